"""Prometheus metrics, in a registry of their own so that a host's is left alone."""

from collections import Counter as Tally
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from offramp.runtime.model import Model, batcher_of, info_of

SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class Metrics(Collector):
    def __init__(self, model: Model) -> None:
        self._model, self.registry = model, CollectorRegistry()
        self._exits, self._truncated, self.in_progress = Tally[int](), 0, 0
        self._labels = Tally[str]()
        self._inputs = self._reruns = self._unfamiliar = 0
        self.latency = Histogram(
            "offramp_request_seconds",
            "From a request's headers to the end of its response",
            ["route", "status"],
            buckets=SECONDS,
            registry=self.registry,
        )
        self.swaps = Counter(
            "offramp_swaps", "Reloads of the bundle", ["outcome"], registry=self.registry
        )
        self.registry.register(self)

    def answered(self, results: Sequence[Any]) -> None:
        self._inputs += len(results)
        for result in results:
            self._exits.update(getattr(result, "exit_layers", None) or [result.exit_layer])
            self._reruns += getattr(result, "rerun", False)
            self._unfamiliar += getattr(result, "unfamiliar", False)
            self._truncated += result.truncated
            self._labels.update(_labels_of(result))

    def collect(self) -> Iterator[Metric]:
        model, certificate = self._model, self._model.certificate
        exits = CounterMetricFamily(
            "offramp_exits", "Rows, or generated tokens, by their last layer", labels=["layer"]
        )
        has_student = bool(certificate and certificate.student_share is not None)
        for layer in range(
            0 if has_student or self._exits[0] else 1, info_of(model).num_layers + 1
        ):
            exits.add_metric([str(layer)], self._exits[layer])
        yield exits
        if self._labels:
            labels = CounterMetricFamily(
                "offramp_labels", "Inputs that were given each label", labels=["label"]
            )
            for label, count in self._labels.items():
                labels.add_metric([label], count)
            yield labels
        counters = {
            "inputs": ("Inputs that were answered", self._inputs),
            "truncated": ("Inputs that were cut to the token limit", self._truncated),
        }
        if certificate and certificate.rerun_share is not None:
            counters["reruns"] = "Inputs that ended in doubt, and were run again", self._reruns
        gauges: dict[str, tuple[str, float]] = {
            "requests_in_progress": ("This one among them", self.in_progress),
            "queue_inputs": ("Inputs that wait for their first layer", len(batcher_of(model))),
            "queue_limit": ("The most that may wait", batcher_of(model).most_waiting),
            "full_model": (
                "1 while the original is served",
                not (certificate and certificate.certified),
            ),
        }
        if certificate:
            gauges["tolerance"] = "Of the certificate", certificate.tolerance
        if certificate and (share := certificate.unfamiliar_share) is not None:
            counters["unfamiliar"] = (
                "Inputs that the gate sent to the whole model",
                self._unfamiliar,
            )
            gauges["unfamiliar_usual_share"] = "Of the calibration rows", share
        if audit := model.audit:
            counters |= {
                "audits": ("Inputs that were compared with the original", audit.audits),
                "audits_skipped": (
                    "Drawn with a full backlog, or uncertified settings",
                    audit.skipped,
                ),
                "audits_failed": ("Audits that ended in an error", audit.failed),
            }
            gauges |= {
                "audit_loss_sum": ("Of all audits", (audit.mean_loss or 0) * audit.audits),
                "audit_evidence": ("The alarm is raised at 1", audit.evidence),
                "audit_alarm": ("1 once the tolerance is shown broken", audit.alarmed),
            }
        for family, table in ((CounterMetricFamily, counters), (GaugeMetricFamily, gauges)):
            for name, (meaning, value) in table.items():
                yield family(f"offramp_{name}", meaning, value=value)


class ByModel(Collector):
    """The metrics of several bundles, told apart by the label `model`."""

    def __init__(self, metrics: Mapping[str, Metrics]) -> None:
        self._metrics = metrics

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for name, each in self._metrics.items():
            for found in each.registry.collect():
                new = Metric(found.name, found.documentation, found.type)
                families.setdefault(found.name, new).samples += [
                    x._replace(labels={"model": name, **x.labels}) for x in found.samples
                ]
        yield from families.values()


def _labels_of(result: Any) -> Iterable[str]:
    """They are the bundle's own, so that no client can add series."""
    if hasattr(result, "entities"):
        return {each.entity_group for each in result.entities}
    return getattr(result, "labels", [result.label] if hasattr(result, "label") else [])
