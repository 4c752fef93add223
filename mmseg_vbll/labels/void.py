"""Tell the 255 that means "no label" from the 255 that marks the foreground."""

from collections.abc import Collection, Iterable

from mmseg_vbll.labels.encoding import MaskEncoding
from mmseg_vbll.labels.mask_file import MaskContent


def hidden_foreground(
    masks: Iterable[MaskContent], encoding: MaskEncoding, classes: int, stated: Collection[object] = ()
) -> list[str]:
    """A problem if masks of 0 and 255 would be read as one class and void. `stated` values are surely void."""
    tops = {top for top in (255, 65535) if encoding.labels.get(top) == encoding.ignore_index} - {*stated}
    suspect = None
    for mask in masks if tops else ():
        own_tops, others = (tops & {*mask.counts}) - {mask.no_data}, mask.counts.keys() - {0, *tops}
        if not mask.is_grey:
            continue
        # With two classes, some masks may hold 1 and others 255. Only one with both shows that those differ.
        if others and (own_tops or classes > 2 or encoding.void_is_stated):
            return []
        if own_tops and not others:
            suspect = suspect or (mask.path, max(own_tops))
    if suspect is None:
        return []
    path, top = suspect
    return [
        f"{path} holds no label but 0 and {top}, and {top} is read as void. If it marks a class, save the masks "
        f"with that class's value, or list it in the dataset's `mask_values`. If it is void, say so with "
        f"--void {top}, or in the dataset's `void_values`."
    ]
