"""What a generator's graphs need of a layout, beyond what an encoder's do."""

from abc import abstractmethod
from typing import NamedTuple

from offramp.graphs.layouts.base import Layout
from offramp.graphs.spec import Attention, GeneratorSpec, InputEmbedding
from offramp.runtime.generation.schema import Beams, Rules


class Choosing(NamedTuple):
    """How features become tokens."""

    rules: Rules
    screen: bool = False
    beams: Beams | None = None  # that are served


class GeneratorLayout(Layout):
    """The state between layers is in fp32, and each attention has its projections joined."""

    state: str  # the name of the input that holds the states from the stage before
    steps_only = False  # these are a decoder's layers, and it never reads a prompt

    @property
    def state_dtype(self) -> str:
        return "float32"

    def residual(self, x: str, change: str) -> str:
        return self.op("Add", x, self.upcast(change))

    def with_skipped(self, x: str, width: int) -> str:
        """Adds the states of earlier tokens that took an exit, and still need keys and values."""
        return x

    def unless_exited(self, x: str, previous: str) -> str:
        """Keeps the `previous` state of a token that has taken an exit."""
        return x

    @abstractmethod
    def embed_new(self, spec: InputEmbedding) -> str:
        """Embeds the tokens that a pass adds to its rows."""

    @abstractmethod
    def attend_encoder(self, x: str, spec: Attention) -> str:
        """Attends within each whole input."""

    @abstractmethod
    def attend_cached(self, number: int, x: str, spec: Attention) -> str:
        """Writes the new keys and values into the cache of layer `number`, and attends to it."""

    @abstractmethod
    def attend_source(self, number: int, x: str, spec: Attention) -> str:
        """Attends to the keys and values that `output_source` made for layer `number`."""

    @abstractmethod
    def output_source(self, name: str, x: str, spec: Attention) -> None:
        """Outputs an input's keys or values for cross-attention, as [rows, heads, length, size]."""

    @abstractmethod
    def newest(self, x: str, width: int) -> str:
        """Picks the states [rows, width] whose next token is scored."""

    @abstractmethod
    def head_input(self, width: int) -> str:
        """Gives the states [rows, width] that an exit reads in a graph of its own."""

    @abstractmethod
    def cosine(self, a: str, b: str) -> str:
        """Computes the cosine [rows] between two states of each row."""

    @abstractmethod
    def choose(self, features: str, spec: GeneratorSpec, how: Choosing, gap: bool) -> None:
        """Outputs `token`, its `score` and, if asked, `softmax`: the two top probabilities' gap."""
