"""A benchmark's result as a Markdown table, and as JSON."""

from selfsup.storage.atomic import write_json


def show_rows(rows, json_file=None):
    print(f"\n| {' | '.join(rows[0])} |\n|{'---|' * len(rows[0])}")
    for row in rows:
        cells = (f"{v:.3f}" if isinstance(v, float) else str(v) for v in row.values())
        print(f"| {' | '.join(cells)} |")
    if json_file:
        write_json(json_file, rows)
