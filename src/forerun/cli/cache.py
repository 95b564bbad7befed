"""`forerun cache`: the packed models."""

from datetime import datetime


def list_cache() -> None:
    """List the packed models, most recently used first."""
    from forerun.weights.packed_cache import list_entries, read_size_limit

    limit = read_size_limit()
    entries = list_entries()
    for entry in entries:
        description = entry.read_description()
        details = ", ".join(description.get(key, "?") for key in ("weights", "role"))
        name = "".join(filter(str.isprintable, description.get("model", "(unfinished or corrupt)")))
        last_use = datetime.fromtimestamp(entry.last_use_time).strftime("%Y-%m-%d %H:%M")
        print(f"{entry.nbytes / 1e9:7.2f} GB  {last_use}  {name} ({details})")
    total_bytes = sum(entry.nbytes for entry in entries)
    print(f"{total_bytes / 1e9:7.2f} GB in all; FORERUN_CACHE_GB allows {limit / 1e9:g}")


def clean_cache() -> None:
    """Delete the packed models. Each is packed again when it is next loaded."""
    from forerun.weights.packed_cache import evict_entries

    print(f"Freed {evict_entries(0) / 1e9:.2f} GB.")
