import hashlib
import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest

from edgeboxes.cli.main import main
from edgeboxes.fs import parse_location
from edgeboxes.sources.tar import split_file
from edgeboxes.store.writer import Row
from tests.support.annotations import write_coco
from tests.support.datasets import make_tar, write_files
from tests.support.images import make_jpeg
from tests.support.outputs import write_output

IMAGE, OTHER_IMAGE = make_jpeg(0, 60, 40), make_jpeg(1, 60, 40)
MARKUP = "\"'><script>document.title='ran'</script><b>{{7*7}}&amp;"
ERROR = "</td></script><b>truncated</b>"
CAT, DOG = (10, 5, 30, 25), (40, 20, 58, 38)
# The cat is the first box, and the dog the twentieth.
BOXES = np.array([CAT, *[(0, 0, 5, 5)] * 18, DOG])


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.addresses, self.text = [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.addresses += [value for name, value in attributes if name in ("href", "src")]

    def handle_data(self, data):
        self.text += data


def make_row(key, data=IMAGE, **columns):
    columns.setdefault("source_sha256", hashlib.sha256(data).hexdigest())
    return Row(key, 60, 40, BOXES, np.linspace(1, 0.05, len(BOXES)), **columns)


def write_directory_output(tmp_path, files, rows, **options):
    write_files(tmp_path / "images", files)
    source = {"kind": "folder", "uri": f"{tmp_path}/images"}
    write_output(tmp_path / "out", rows, source=source, **options)


def run_show(tmp_path, *options):
    assert main(["show", *map(str, [tmp_path / "out", tmp_path / "page.html", *options])]) == 0
    return (tmp_path / "page.html").read_text()


def parse_script_constant(html, name):
    return json.loads(re.search(rf"const {name} = (.*);", html)[1])


@pytest.fixture
def pages(tmp_path):
    """The page without annotations, and with them."""
    key = MARKUP + ".jpg"
    rows = [make_row(key), make_row("resized.jpg"), Row(MARKUP, error=ERROR, error_kind="corrupt")]
    write_directory_output(tmp_path, {key: IMAGE, "resized.jpg": make_jpeg(0, 61, 40)}, rows)
    coco = write_coco(tmp_path / "a.json", {"resized.jpg": (60, 40, [CAT, DOG, (*DOG, 1)])})
    return run_show(tmp_path), run_show(tmp_path, "--annotations", coco)


def test_page_is_self_contained_and_escapes_text(pages):
    page = Page(pages[0])
    assert page.text.count(MARKUP) == 2 and ERROR in page.text
    assert page.tags.count("script") == 1 and "b" not in page.tags
    assert [address[:16] for address in page.addresses] == ["#failures", "data:image/jpeg;"]
    assert "1 corrupt" in page.text and "has changed since the run" in page.text


def test_page_names_preset_without_its_parameters(pages):
    assert "Preset paper-70." in Page(pages[0]).text and "kappa" not in pages[0]


def test_changed_image_of_equal_size_has_no_thumbnail(tmp_path, capsys):
    write_directory_output(tmp_path, {"a.jpg": OTHER_IMAGE}, [make_row("a.jpg")])
    page = Page(run_show(tmp_path))
    assert page.addresses == [] and "has changed since the run" in page.text
    assert "a.jpg: No thumbnail: the image has changed" in capsys.readouterr().out


def test_row_without_checksum_has_thumbnail_only_if_version_is_unchanged(tmp_path):
    write_files(tmp_path / "images", {"a.jpg": IMAGE})
    current = parse_location(tmp_path / "images/a.jpg").stat().version.partition("|")[0]
    for version, thumbnail_count in (current, 1), (current + "0", 0), (None, 0):
        row = make_row("a.jpg", source_sha256=None, source_version=version)
        write_directory_output(tmp_path, {}, [row])
        assert len(Page(run_show(tmp_path)).addresses) == thumbnail_count


def test_thumbnails_come_from_tar_and_boxes_are_shown_without_it(tmp_path, capsys):
    members = [("1.jpg", IMAGE), ("2.jpg", IMAGE), ("2.jpg", OTHER_IMAGE)]
    write_files(tmp_path, {"a.tar": make_tar(members)})
    # As in format version 1, which has duplicate keys and no checksums.
    version = parse_location(tmp_path / "a.tar").stat().version
    columns = {"entry": "a.tar", "source_sha256": None, "source_version": version}
    rows = [make_row(f"a.tar/{name}", **columns) for name, _ in members]
    write_output(tmp_path / "out", rows, source={"kind": "tar", "uri": f"{tmp_path}/a.tar"})
    assert len(Page(run_show(tmp_path)).addresses) == 1
    (tmp_path / "a.tar").unlink()
    page = Page(run_show(tmp_path))
    assert (page.addresses, page.tags.count("figure")) == ([], 3)
    assert "a.tar does not exist" in capsys.readouterr().out


def test_duplicate_name_keyed_by_split_start_gets_its_own_thumbnail(tmp_path):
    """Format version 2 put the start of the split in the key, not the member's position."""
    padding = [(f"{index}.bin", bytes(1 << 20)) for index in range(5)]
    write_files(tmp_path, {"a.tar": make_tar([("1.jpg", IMAGE), *padding, ("1.jpg", OTHER_IMAGE)])})
    first, second = split_file(parse_location(tmp_path / "a.tar").stat())
    rows = [
        make_row("a.tar/1.jpg", entry=first.name),
        make_row(f"a.tar/#{second.start}/1.jpg", OTHER_IMAGE, entry=second.name),
    ]
    write_output(tmp_path / "out", rows, source={"kind": "tar", "uri": f"{tmp_path}/a.tar"})
    assert len(set(Page(run_show(tmp_path)).addresses)) == 2


def test_secrets_stored_by_earlier_release_are_redacted(tmp_path, capsys):
    keys = ["0.jpg?sig=SECRET", "//host/b.jpg?a=1&sig=SECRET", "https:/user:SECRET@host/c.jpg"]
    keys.append("d.jpg?SECRET")
    rows = [make_row(key) for key in keys]
    rows += [Row(f"x/{key}", error=f"/data/{key} is missing", error_kind="missing") for key in keys]
    write_directory_output(tmp_path, {"other.jpg": IMAGE}, rows)
    html = run_show(tmp_path)
    assert "SECRET" not in html + capsys.readouterr().out
    assert "/data/0.jpg is missing" in html and "//host/b.jpg" in html


def test_score_threshold_selects_drawn_boxes(tmp_path):
    write_directory_output(tmp_path, {"a.jpg": IMAGE}, [make_row("a.jpg")])
    html = run_show(tmp_path, "--score-threshold", "0.62")
    assert parse_script_constant(html, "drawings")[0]["boxes"] == BOXES[:8].tolist()
    initial_stop = int(re.search(r'id="slider".* value="(\d+)"', html)[1])
    assert parse_script_constant(html, "stops")[initial_stop] == 8


@pytest.mark.parametrize("is_annotated", [False, True])
def test_sample_has_requested_size_despite_failed_rows(tmp_path, is_annotated):
    failed = {0, 1, 4, 5, 6, 7, 8, 9, 13, 19}
    keys = [f"{index:02}.jpg" for index in range(20)]
    rows = [
        Row(key, error="truncated", error_kind="corrupt") if index in failed else make_row(key)
        for index, key in enumerate(keys)
    ]
    write_directory_output(tmp_path, dict.fromkeys(keys, IMAGE), rows, shard_size=4)
    coco = write_coco(tmp_path / "a.json", dict.fromkeys(keys, (60, 40, [CAT])))

    def sample_keys(*options):
        html = run_show(tmp_path, *options, *["--annotations", coco] * is_annotated)
        return re.findall("<bdi>(.*)</bdi>", html)

    assert sample_keys() == [key for index, key in enumerate(keys) if index not in failed]
    samples = [sample_keys("--sample", 4, "--seed", seed) for seed in (0, 0, 1)]
    assert list(map(len, samples)) == [4, 4, 4] and samples[0] == samples[1] != samples[2]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_slider_redraws_and_recounts_in_browser(tmp_path, pages):
    script = """<script>
        const readState = () => [...["count", "found", "missed"].map(id => getElement(id).value),
            document.querySelector("path.best").getAttribute("d").split("M").length - 1];
        const before = readState();
        getElement("slider").value = 5;
        getElement("slider").dispatchEvent(new Event("input", { bubbles: true }));
        document.title = `${before} then ${readState()}`;
    </script>"""
    (tmp_path / "scripted.html").write_text(pages[1].replace("</body>", script + "</body>"))
    command = [
        *("chromium", "--headless", "--disable-gpu", "--no-first-run", "--dump-dom"),
        *("--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"),
        *([] if os.geteuid() else ["--no-sandbox"]),
        f"--user-data-dir={tmp_path}/browser",
        (tmp_path / "scripted.html").as_uri(),
    ]
    page = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300).stdout
    assert re.search("<title>(.*)</title>", page)[1] == "20,2,0,2 then 10,1,1,1"
