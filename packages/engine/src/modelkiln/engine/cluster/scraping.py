"""The metrics of all replicas, in one answer."""

from collections.abc import Iterable, Mapping

from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector


class Merged(Collector):
    """Each sample gets a `replica` label. A sum would fall whenever a replica was replaced."""

    def __init__(self, texts: Mapping[str, str]) -> None:
        self._texts = texts

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        for replica, text in sorted(self._texts.items()):
            for own in text_string_to_metric_families(text):
                empty = Metric(own.name, own.documentation, own.type)
                family = families.setdefault(own.name, empty)
                for sample in own.samples:
                    family.add_sample(
                        sample.name, sample.labels | {"replica": replica}, sample.value
                    )
        yield GaugeMetricFamily("modelkiln_replicas", "Those that answered.", len(self._texts))
        yield from families.values()

    def text(self) -> bytes:
        return generate_latest(self)
