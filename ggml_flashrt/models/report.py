"""What `quantize` did with each tensor, as text."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from ggml_flashrt.models.selection import Choice


def report_lines(choices: Sequence[Choice]) -> Iterator[str]:
    """Count the converted tensors, and list the kept ones by reason, with the layers of one name folded together."""
    converted = Counter(choice.target.type for choice in choices if not choice.kept_because)
    yield "Converted: " + ", ".join(f"{count} to {kind}" for kind, count in converted.most_common())
    kept: defaultdict[str, defaultdict[tuple[str, str], list[str]]] = defaultdict(lambda: defaultdict(list))
    for choice in choices:
        if choice.kept_because:
            pattern = re.sub(r"^blk\.\d+\.", "blk.*.", choice.source.name)
            kept[choice.kept_because][pattern, choice.source.type].append(choice.source.name)
    for reason, groups in kept.items():
        yield f"Kept ({reason}):"
        for (pattern, kind), names in groups.items():
            yield f"  {kind:5} {names[0]}" if len(names) == 1 else f"  {kind:5} {pattern} ({len(names)} layers)"
