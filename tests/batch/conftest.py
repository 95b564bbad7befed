import json

import pytest


@pytest.fixture
def answer_records(run, tmp_path):
    """Run `forerun batch -n 6` on JSON records; return the status, the answers and stderr."""

    def reject_constant(name):
        raise AssertionError(f"{name} isn't valid JSON")

    def run_batch(records, *flags, output_name="out.jsonl"):
        input_path = tmp_path / "in.jsonl"
        output_path = tmp_path / output_name
        input_path.write_text("".join(json.dumps(record) + "\n" for record in records))
        status, _, stderr = run("batch", input_path, output_path, "-n", 6, *flags)
        lines = output_path.read_bytes().splitlines()
        return status, [json.loads(line, parse_constant=reject_constant) for line in lines], stderr

    return run_batch
