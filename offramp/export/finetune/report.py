"""What a fine-tuning tells the user, who decides from it whether to adopt the checkpoint."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Assessment:
    """One checkpoint's greedy texts on the held-out rows."""

    quality: dict[str, float]  # against the references, from 0 to 100; empty with none
    agreement: tuple[float, ...]  # by layer: the share of tokens that it names as the last does


@dataclass(frozen=True)
class FineTuning:
    trained_rows: int
    epochs: float
    held_out_rows: int
    referenced: int  # of those
    distance: float  # between the two checkpoints' texts: the mean of 1 - ROUGE-L
    stock: Assessment
    tuned: Assessment

    def lines(self) -> list[tuple[str, str]]:
        held_out = f"{self.held_out_rows:,} rows, {self.referenced:,} of them with references"
        found = [
            ("Trained on", f"{self.trained_rows:,} rows, for {self.epochs:.1f} epochs"),
            ("Held out", held_out),
            ("Distance", f"{self.distance:.3f} from the stock checkpoint's texts, by rouge-l"),
        ]
        for name, score in self.tuned.quality.items():
            stock = self.stock.quality[name]
            found.append((name.upper(), f"{score:.1f} fine-tuned, {stock:.1f} stock"))
        by_layer = zip(self.tuned.agreement[:-1], self.stock.agreement, strict=False)
        for depth, (tuned, stock) in enumerate(by_layer, 1):
            agrees = f"{tuned:.0%} fine-tuned, {stock:.0%} stock, of tokens are the last layer's"
            found.append((f"Layer {depth}", agrees))
        return found
