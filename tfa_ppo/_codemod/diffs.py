"""Unified diffs of edits that keep the line count. `difflib` takes quadratic time for these."""

_CONTEXT_LINE_COUNT = 3


def format_diff(name: str, old: bytes, new: bytes) -> str:
    """Returns the unified diff of two versions of the file `name`, or "" if they are equal."""
    old_lines, new_lines = (
        [line.decode(errors="backslashreplace") for line in data.splitlines(keepends=True)]
        for data in (old, new)
    )
    hunks: list[range] = []
    for index, (old_line, new_line) in enumerate(zip(old_lines, new_lines, strict=True)):
        if old_line != new_line:
            start = max(index - _CONTEXT_LINE_COUNT, 0)
            if hunks and start <= hunks[-1].stop:
                start = hunks.pop().start
            hunks.append(range(start, min(index + _CONTEXT_LINE_COUNT + 1, len(old_lines))))
    output = [f"--- {name}\n", f"+++ {name}\n"] if hunks else []
    for hunk in hunks:
        span = f"{hunk.start + 1},{len(hunk)}" if len(hunk) > 1 else str(hunk.stop)
        output.append(f"@@ -{span} +{span} @@\n")
        added_lines: list[str] = []  # They follow all removed lines of their run.
        for index in hunk:
            if old_lines[index] == new_lines[index]:
                output += (*added_lines, f" {old_lines[index]}")
                added_lines = []
            else:
                output.append(f"-{old_lines[index]}")
                added_lines.append(f"+{new_lines[index]}")
        output += added_lines
    return "".join(
        line if line.endswith(("\n", "\r")) else f"{line}\n\\ No newline at end of file\n"
        for line in output
    )
