def check_trace(result, prompt_ids):
    """Assert that the steps are trees whose accepted paths give the result's tokens and stats."""
    token_ids = list(prompt_ids)
    for step in result.trace:
        root, *draft_nodes = step.nodes
        assert (root.token, root.parent, root.source) == (token_ids[-1], -1, "")
        assert root.probability is None
        for index, node in enumerate(draft_nodes, 1):
            assert 0 <= node.parent < index and node.source
            assert node.probability is None or 0 <= node.probability <= 1
        path = [step.nodes[index] for index in step.accepted_path]
        assert [node.parent for node in path] == [0, *step.accepted_path][:-1]
        assert [node.token for node in path] == step.tokens[: len(path)]
        assert len(step.tokens) - len(path) in ((0, 1) if step is result.trace[-1] else (1,))
        token_ids += step.tokens
    assert token_ids == [*prompt_ids, *result.tokens]
    assert len(result.trace) == result.stats.passes + 1
    assert sum(len(step.nodes) - 1 for step in result.trace) == result.stats.drafted
    assert sum(len(step.accepted_path) for step in result.trace) == result.stats.accepted
