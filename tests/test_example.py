import numpy as np
import pytest

from edgeboxes.store.writer import Row
from tests.support.images import encode_image
from tests.support.outputs import write_output

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_data_loader_transforms_boxes_with_their_images(tmp_path, method):
    from examples.data_loader import ImagesWithProposals, collate_batch

    upright = np.zeros((200, 300), np.uint8)
    upright[20:90, 30:130] = 255
    box = np.array([[30, 20, 130, 90]]), np.ones(1)
    rows = [Row("failed.png", error="truncated", error_kind="corrupt")]
    for index in range(12):
        stored, tag = (np.rot90(upright), 6) if index % 2 else (upright, 1)
        (tmp_path / f"{index}.png").write_bytes(encode_image(stored, "PNG", orientation=tag))
        rows.append(Row(f"{index}.png", 300, 200, *box, exif_orientation=tag, exif_applied=tag > 1))
    write_output(tmp_path / "out", rows)

    torch.manual_seed(0)
    dataset, left_edges = ImagesWithProposals(tmp_path / "out", tmp_path), []
    options = {"num_workers": 1, "multiprocessing_context": method, "collate_fn": collate_batch}
    for images, regions in torch.utils.data.DataLoader(dataset, 4, **options):
        for batch_index, *corners in regions.tolist():
            y, x = np.nonzero(images[int(batch_index), 0].numpy() > 0.5)
            assert corners == pytest.approx([x.min(), y.min(), x.max() + 1, y.max() + 1], abs=1)
            left_edges.append(round(corners[0]))
    assert len(left_edges) == 12 and set(left_edges) == {72, 408}
