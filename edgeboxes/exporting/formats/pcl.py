"""pcl.pytorch's proposal file, which has wetectron's layout."""

from edgeboxes.exporting.formats.wetectron import WetectronExporter


class PclExporter(WetectronExporter):
    loader = "opencv"
    min_boxes = 3


EXPORTER = PclExporter
