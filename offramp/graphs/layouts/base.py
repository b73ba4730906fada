"""The operations that the block and the heads are written against."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from offramp.graphs.builder import Graph, Shape
from offramp.graphs.ops import activation
from offramp.graphs.spec import Attention, Linear, Norm, Weight

NOWHERE = 2**30  # a position after every query and every row's end


class Layout(Graph, ABC):
    """A graph whose per-token values are packed, [tokens, ...], or padded, [rows, length, ...]."""

    dtype: str  # of matrix products
    index_dtype: str  # of token ids and lengths

    # Set once tokens have been merged: how many each stands for [tokens], and the rows' lengths.
    sizes: str | None = None
    merged_lengths: str | None = None

    @property
    def state_dtype(self) -> str:
        """The type of the states between two layers."""
        return self.dtype

    def add_input(self, name: str, dtype: str | None = None, *sizes: int) -> str:
        return self.input(name, dtype or self.index_dtype, self.shape_of(name, sizes))

    def add_output(self, name: str, value: str, *sizes: int) -> None:
        self.output(name, value, self.shape_of(name, sizes), self.types[value])

    def hidden_input(self, width: int) -> str:
        return self.add_input("hidden", self.dtype, width)

    def lengths(self) -> str:
        return self.merged_lengths or self.add_input("lengths")

    def upcast(self, x: str) -> str:
        return self.cast(x, "float32")

    def downcast(self, x: str) -> str:
        return self.cast(x, self.dtype)

    def column(self, x: str) -> str:
        """Reshapes [n, ...] to [n, 1, ...]."""
        return self.unsqueeze(x, 1)

    def unsqueeze(self, x: str, *axes: int) -> str:
        return self.op("Unsqueeze", x, self.constant(axes))

    def block_input(self, x: str, norm: Norm | None) -> str:
        """Prepares the states for an attention or an MLP to read."""
        return self.downcast(self.norm(x, norm))

    def residual(self, x: str, change: str) -> str:
        return self.op("Add", change, x)

    def activation(self, x: str, name: str) -> str:
        return activation(self, x, name)

    def linear_activation(self, x: str, spec: Linear, name: str, upcast: bool = False) -> str:
        """Applies a linear map and then an activation, which `upcast` computes in fp32."""
        y = self.linear(x, spec)
        return self.activation(self.upcast(y) if upcast else y, name)

    def norm(self, x: str, spec: Norm | None) -> str:
        if spec is None:
            return x
        weights = [self.like(x, w) for w in (spec.weight, spec.bias) if w is not None]
        kind = "RMSNormalization" if spec.bias is None else "LayerNormalization"
        return self.op(kind, x, *weights, epsilon=spec.epsilon)

    def pad(self, x: str) -> str:
        """Converts from this layout to [rows, length, ...]."""
        return x

    def unpad(self, x: str, *trailing: int) -> str:
        """Converts [rows, length, *trailing] back to this layout."""
        return x

    def share_prefixes(self, x: str, width: int) -> str:
        """From here to `unshare`, tokens that rows begin with alike may be computed only once."""
        return x

    def unshare(self, x: str, width: int) -> str:
        return x

    def key_columns(self, spec: Attention) -> str:
        """Gives each key's position. Those of the opening lie before 0."""
        if spec.opening is None:
            return self.columns()
        before = [*range(-spec.opening.tokens, 0), *[NOWHERE] * (spec.slots - spec.opening.tokens)]
        return self.op("Concat", self.constant(before, self.index_dtype), self.columns(), axis=0)

    def key_counts(self, spec: Attention) -> str:
        lengths = self.lengths()
        return self.op("Add", lengths, self.like(lengths, spec.slots)) if spec.slots else lengths

    def for_each_row(self, x: str) -> str:
        """`x` [1, heads, a, b], ready to be a factor of a product for each row."""
        return x

    def first_token_attention(self, query: str, key: str, value: str, spec: Attention) -> str:
        """`attention` where the query and the result are truncated."""
        return self.attention(query, key, value, spec, None)

    @abstractmethod
    def shape_of(self, name: str, sizes: Sequence[int]) -> Shape:
        """The shape of an input or output. `sizes` are the dimensions that the model fixes."""

    @abstractmethod
    def columns(self) -> str:
        """Gives 0, 1, and so on up to the padded length."""

    @abstractmethod
    def mask(self) -> str:
        """Gives [rows, length], which is true at tokens and false at padding."""

    @abstractmethod
    def positions(self, limit: int) -> str:
        """Gives each token's index in its row, to look up in a table of `limit` positions."""

    @abstractmethod
    def token_ones(self) -> str:
        """The integer 1 at tokens, and 0 at padding."""

    @abstractmethod
    def truncate(self, x: str) -> str:
        """Keep only each row's first token, for a last layer that computes no others."""

    @abstractmethod
    def first_token(self, x: str, truncated: bool = False) -> str:
        """Gives each row's first token in fp32. If `truncated`, `x` holds no others."""

    @abstractmethod
    def last_token(self, x: str) -> str:
        """Gives each row's last token in fp32."""

    @abstractmethod
    def first_two_tokens(self, x: str, norm: Norm | None) -> str:
        """Gives each row's first two tokens in fp32, normalized and concatenated."""

    @abstractmethod
    def with_neighbours(self, x: str, distance: int) -> str:
        """Puts each token between the two that lie so far away in its row, or between zeros."""

    @abstractmethod
    def max_pool(self, x: str) -> str:
        """Gives the maximum over each row's tokens in fp32, as [rows, width]."""

    @abstractmethod
    def attention_pool(self, x: str, weight: Weight) -> str:
        """Pools each row in fp32. A column of `weight` scores the tokens for one slice of `x`."""

    @abstractmethod
    def attention(self, query: str, key: str, value: str, spec: Attention, bias: str | None) -> str:
        """Multi-head attention on [rows, length, width], with the padding masked."""

    @abstractmethod
    def embed_patches(self, spec: Linear) -> str:
        """The bias of `spec` is zero, since the position embeddings include it."""

    @abstractmethod
    def linear(self, x: str, spec: Linear, bias: bool = True, lowest: float | None = None) -> str:
        """`lowest` is a lower bound of `x` near zero, which lets int8 round it more finely."""

    @abstractmethod
    def halves(self, x: str, size: int) -> list[str]:
        """Splits each token's values into two parts of that size."""
