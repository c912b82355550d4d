from .api import boxes_from_edges as boxes_from_edges
from .api import propose as propose
from .evaluation.evaluate import evaluate as evaluate
from .exporting.export import export as export
from .inspection.status import status as status
from .inspection.verify import verify as verify
from .job.run import run as run
from .parameters import Proposals as Proposals
from .store.reader import open_dataset as open_dataset

__version__: str
