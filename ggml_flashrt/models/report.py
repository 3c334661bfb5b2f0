"""What `quantize` did with each tensor, as text."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from ggml_flashrt.models.selection import Choice


def report_lines(choices: Sequence[Choice]) -> Iterator[str]:
    """Count the converted tensors, and list the exceptions by reason, with the layers of one name folded together."""
    if converted := Counter(choice.target.type for choice in choices if not choice.kept_because):
        yield "Converted: " + ", ".join(f"{count} to {kind}" for kind, count in converted.most_common())
    sections: defaultdict[str, defaultdict[tuple[str, str], list[str]]] = defaultdict(lambda: defaultdict(list))
    for choice in sorted(choices, key=lambda choice: bool(choice.kept_because)):
        if reason := choice.kept_because or choice.changed_because:
            title = f"{'Kept' if choice.kept_because else 'Changed'} ({reason}):"
            pattern = re.sub(r"^blk\.\d+\.", "blk.*.", choice.source.name)
            sections[title][pattern, choice.target.type].append(choice.source.name)
    for title, groups in sections.items():
        yield title
        for (pattern, kind), names in groups.items():
            yield f"  {kind:5} {names[0]}" if len(names) == 1 else f"  {kind:5} {pattern} ({len(names)} layers)"
