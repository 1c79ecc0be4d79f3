"""The shapes that `run` gives a model for texts or pictures, whatever the files hold."""

from collections.abc import Sequence

from trtsmith.core.shapes import LARGEST_SIZE, Profile, Shapes, admits
from trtsmith.core.tensors import TensorSpec
from trtsmith.formats.processor import MASK, Processor
from trtsmith.tasks.data.layout import Layout
from trtsmith.tasks.data.lengths import Lengths
from trtsmith.tasks.results.ordering import have_one_size

_Specs = Sequence[TensorSpec]


def usual_shapes(
    inputs: _Specs,
    outputs: _Specs,
    profiles: Sequence[Profile],
    processor: Processor | None,
    is_independent: bool,
) -> list[Shapes]:
    """List them, the likeliest first. There are none where only the data decides."""
    names, found = [each.name for each in inputs], list[Shapes]()
    if processor and processor.tokenizer:
        if processor.pads and MASK in names and set(names) <= set(processor.inputs):
            lengths = Lengths.of(inputs, profiles, processor.inputs)
            limit = min(lengths.longest, processor.longest or lengths.longest)
            is_sorted = is_independent and have_one_size(outputs)
            found = [dict.fromkeys(names, each) for each in lengths.shapes(limit, is_sorted)]
    elif [len(each.shape) for each in inputs] == [4]:
        layout, (axes,) = Layout.of(inputs, profiles, [4]), profiles[0].values()
        for rows in dict.fromkeys(
            (layout.batch, layout.least_batch, layout.for_many(LARGEST_SIZE).batch)
        ):
            found.append({names[0]: (max(rows, 1), *(axis.opt for axis in axes[1:]))})
    return [each for each in found if any(admits(profile, each) for profile in profiles)]
