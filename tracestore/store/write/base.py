"""What a run notes of the weights that its draws leave out, so that another base is refused."""

from collections.abc import Iterable

from tracestore._utils.aliases import Json, Named, PyTree
from tracestore._utils.digests import digest, sized_digest
from tracestore._utils.tensors import base_weights, first_values, is_dtensor, is_torch
from tracestore._utils.trees import children_of, walk
from tracestore.store.format.schema import BASE
from tracestore.store.write.intake.draws import Leaves


def _is_whole(array: PyTree) -> bool:
    is_here = getattr(array, "is_fully_addressable", True) and not getattr(array, "is_meta", False)
    return is_here and not is_dtensor(array)


class Base:
    """Appended arrays are known by their first values, as a loop may rename or copy them."""

    def __init__(self, identity: Named) -> None:
        self._declared: list[PyTree] = []
        base = identity.get("base")
        if is_torch(base, "nn.Module"):
            self._declared = base_weights(base)
        elif children_of(base):
            self._declared = [x for _, _, x in walk({"base": base}) if getattr(x, "ndim", 0)]
        self._modules = [each for each in identity.values() if is_torch(each, "nn.Module")]
        self._frozen: list[PyTree] = []  # of the modules that count
        self._seen: list[bytes] = []
        self._appended: set[bytes] | None = None
        self.attrs: Json = {}

    def add_modules(self, modules: Iterable[PyTree]) -> None:
        """Only one that has an appended weight counts. Others may be teachers or averages."""
        self._modules += modules
        self._note()

    def add_first_draw(self, draw: Leaves) -> None:
        if self._declared or any(is_torch(leaf.given) for leaf in draw.values()):
            self._appended = {*draw.starts().values()}
            unkept: list[PyTree] = [each for name, each in draw.given.items() if name not in draw]
            weights = [each for each in unkept if is_torch(each, "nn.Parameter")]
            self._frozen += [each for each in weights if not each.requires_grad]
            self._note()

    def look_again(self) -> None:
        """A base that has changed is noted as a second, so that neither passes for all draws."""
        if self._frozen and self._starts() != self._seen:
            self._note()
            self._frozen = []

    def _starts(self) -> list[bytes]:
        return [first_values(each).tobytes() for each in self._frozen if _is_whole(each)]

    def _is_appended(self, array: PyTree) -> bool:
        return _is_whole(array) and first_values(array).tobytes() in (self._appended or ())

    def _note(self) -> None:
        if self._appended is None:
            return
        for module in self._modules:
            if any(x.requires_grad and self._is_appended(x) for x in module.parameters()):
                self._frozen += [x for x in module.parameters() if not x.requires_grad]
        arrays = self._declared + self._frozen
        self._declared, self._modules, self._seen = [], [], self._starts()
        whole = {id(x): x for x in arrays if _is_whole(x)}
        found = {sized_digest(x) for x in whole.values() if not self._is_appended(x)}
        self.attrs = self.attrs | base_attrs(found)


def base_attrs(digests: set[str]) -> Json:
    return {BASE + digest(digests)[:8]: " ".join(sorted(digests))} if digests else {}
