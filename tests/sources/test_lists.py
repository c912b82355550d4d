import csv
import gzip
import io
import random

import pytest

from edgeboxes.errors import UsageError
from edgeboxes.fs import StorageOptions
from edgeboxes.sources.detect import open_source
from edgeboxes.sources.entries import MISSING
from edgeboxes.sources.lookup import fetch_keys
from tests.support.datasets import (
    list_entries,
    list_versions,
    make_parquet,
    read_contents,
    write_files,
)

FILES = {"a/1.jpg": b"1", "b é, c.JPG": b"2", "#3 100%.png": b"3"}
LISTS = {
    "clean.txt": "a/1.jpg\nb é, c.JPG\n#3 100%.png\n",
    "windows.txt": '\ufeff.\\a\\1.jpg\r\n\r\n"b é, c.JPG" \r\n#3 100%.png',
    "old-mac.txt": "a/1.jpg\rb é, c.JPG\r#3 100%.png\r",
    "titled.txt": "My photographs\n\n./a/1.jpg\n# the rest\nb é, c.JPG\n#3 100%.png\n",
    "labelled.txt": "a/1.jpg 7\nb é, c.JPG 0\n#3 100%.png 12\n",
    "weights.txt": "a/1.jpg 0.5\nb é, c.JPG 1,2,3,4,0\n#3 100%.png 12\n",
    "comment.csv": '# from a.jpg\npath,n\na/1.jpg,1\n# b.jpg\n"b é, c.JPG",2\n#3 100%.png,3\n',
    "series.csv": ',0\n0,a/1.jpg\n1,"b é, c.JPG"\n2,#3 100%.png\n',
    "captions.tsv": 'a/1.jpg\t"Hi" he text\nb é, c.JPG\tx\n#3 100%.png\ty\n',
    "tabs.txt": "Label\tFile Name\n7\ta/1.jpg\n0\tb é, c.JPG\n1\t#3 100%.png\n",
    "clean.csv": 'path,label\na/1.jpg,cat\n"b é, c.JPG",dog\n#3 100%.png,cat\n',
    "total.csv": 'path,size\na/1.jpg,1\n"b é, c.JPG",1\n#3 100%.png,1\nTotal,3\n',
    "bare.csv": '1,a/1.jpg\n2,"b é, c.JPG"\n3,#3 100%.png\n',
    "single.csv": 'PATH\na/1.jpg\n"b é, c.JPG"\n#3 100%.png\n',
    "foreign.csv": "Nr;Datei\n1;a/1.jpg\n2;b é, c.JPG\n3;#3 100%.png\n",
    "excel.CSV": "sep=;\r\nImages;;\r\n;;\r\n;id; Path \r\n;1;a/1.jpg\r\n;;\r\n;2;b é, c.JPG\r\n"
    ";id; Path \r\n;3;#3 100%.png\r\n;Total: 3;\r\n",
    "nul.csv": 'path,note\na/1.jpg\0,x\n"b é, c.JPG","y\0"\n#3 100%.png,z\0\n',
    "cub.txt": "1 a/1.jpg\n2 b é, c.JPG\n3 #3 100%.png\n",
    "id-and-label.txt": "9f-1 a/1.jpg 7\n9f-2 b é, c.JPG 0\n9f-3 #3 100%.png 1\n",
    "mxnet.lst": "0\t7.0\ta/1.jpg\n1\t0.0\tb é, c.JPG\n2\t1.0\t#3 100%.png\n",
    "celeba.txt": "3\nBald Young\na/1.jpg  -1  1\nb é, c.JPG   1 -1\n#3 100%.png  -1 -1\n",
    "wider.txt": "a/1.jpg\n1\n4 3 1 1 0 0\nb é, c.JPG\n0\n#3 100%.png\n1\n5 6 7 8 0 0\n",
    "words.txt": "My image list\na/1.jpg\nb é, c.JPG\n#3 100%.png\n",
    "notes.csv": 'name,file,note\nTom,a/1.jpg,"two\nlines"\nRex,"b é, c.JPG",\nA,#3 100%.png,\n',
}


@pytest.mark.parametrize("name", LISTS)
def test_list_layouts_yield_same_images(tmp_path, name):
    write_files(tmp_path, FILES | {name: LISTS[name].encode()})
    assert read_contents(open_source(tmp_path / name)).data == FILES


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_list_is_read_with_bom_or_utf16(tmp_path, encoding):
    write_files(tmp_path, FILES | {"list.txt": LISTS["tabs.txt"].encode(encoding)})
    assert read_contents(open_source(tmp_path / "list.txt")).data == FILES


def test_list_in_code_page_requires_encoding_option(tmp_path):
    write_files(tmp_path, FILES | {"list.txt": LISTS["clean.txt"].encode("cp1252")})
    with pytest.raises(UsageError, match="--encoding"):
        open_source(tmp_path / "list.txt")
    source = open_source(tmp_path / "list.txt", encoding="cp1252")
    assert read_contents(source).data == FILES
    assert [image.data for image in fetch_keys(source.describe(), ["b é, c.JPG"])] == [b"2"]


def test_title_line_is_counted_and_existing_file_is_kept(tmp_path):
    write_files(tmp_path, FILES | {"scan.dat": b"4", "x.txt": b"Holiday\nscan.dat\na/1.jpg\n"})
    contents = read_contents(open_source(tmp_path / "x.txt"))
    assert contents.data == {"scan.dat": b"4", "a/1.jpg": b"1"}
    assert contents.skipped == {"title line": 1}


@pytest.mark.parametrize("line", ["{}\n", "{},cat\n", "7;{}\n", "{} 0\n"])
@pytest.mark.parametrize("first", ["img_001", "cat", "my scan", "image", "#4"])
def test_existing_name_without_extension_is_not_title(tmp_path, first, line):
    images = {first: b"1", "img_002": b"2", "c.jpg": b"3"}
    write_files(tmp_path, images | {"x.csv": "".join(map(line.format, images)).encode()})
    contents = read_contents(open_source(tmp_path / "x.csv"))
    assert (contents.data, contents.skipped) == (images, {})


@pytest.mark.parametrize("top", ["img_001\nimg_002\n", "cat\ndog\n", "Summer photos\nscans/1\n"])
def test_ambiguous_title_requires_header_option(tmp_path, top):
    write_files(tmp_path, {"c.jpg": b"3", "x.txt": f"{top}c.jpg\n".encode()})
    with pytest.raises(UsageError, match="a title or a missing image: pass --header 2"):
        open_source(tmp_path / "x.txt")
    assert list(list_versions(open_source(tmp_path / "x.txt", header=2))) == ["c.jpg"]
    everything = list_versions(open_source(tmp_path / "x.txt", header=0))
    assert list(everything) == [*top.splitlines(), "c.jpg"]


def test_path_heading_selects_column_without_image_extensions(tmp_path):
    write_files(tmp_path, FILES | {"x.dat": b"4", "x.csv": b"path,mask\nx.dat,a/1.jpg\n"})
    assert list(list_versions(open_source(tmp_path / "x.csv"))) == ["x.dat"]


def test_parquet_list_column_is_selected_by_number(tmp_path):
    table = make_parquet({"mask": ["gone.png"], "label": [1], "photo": ["a/1.jpg"]})
    write_files(tmp_path, FILES | {"x.parquet": table})
    assert list(list_versions(open_source(tmp_path / "x.parquet", column="3"))) == ["a/1.jpg"]


def test_path_resolves_in_either_unicode_normalization(tmp_path):
    lines = "path,image_id\ne\u0301.jpg,12.0\n\u00fc.jpg,007\n"
    write_files(tmp_path, {"\u00e9.jpg": b"1", "u\u0308.jpg": b"2", "x.csv": lines.encode()})
    fetched = read_contents(open_source(tmp_path / "x.csv")).fetched
    assert [(image.data, image.image_id) for image in fetched] == [(b"1", "12"), (b"2", "007")]


def test_path_with_no_break_space_resolves_to_plain_space(tmp_path):
    write_files(tmp_path, {"a b.jpg": b"1", "x.txt": "a\xa0b.jpg\n".encode()})
    assert list(read_contents(open_source(tmp_path / "x.txt")).data.values()) == [b"1"]


def test_parquet_lists_keep_ids(root):
    table = make_parquet({"image_id": [7, 8, 9, 10], "Path": [*FILES, None], "tags": [[1]] * 4})
    write_files(f"{root}/images", FILES)
    write_files(root, {"list.parquet": table})
    contents = read_contents(open_source(f"{root}/list.parquet", image_root=f"{root}/images"))
    assert contents.data == FILES
    assert [image.image_id for image in contents.fetched] == ["7", "8", "9"]
    assert contents.skipped == {"row without a path": 1}


def test_two_image_columns_require_column_option(tmp_path):
    write_files(tmp_path, FILES | {"x.csv": b"photo,mask\na/1.jpg,#3 100%.png\n"})
    with pytest.raises(UsageError, match="photo or mask: choose with --column"):
        open_source(tmp_path / "x.csv")
    with pytest.raises(UsageError, match="no column 'other'"):
        open_source(tmp_path / "x.csv", column="other")
    for column in ("Photo", "1"):
        assert list(list_versions(open_source(tmp_path / "x.csv", column=column))) == ["a/1.jpg"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "contains no images$"),
        ("path\n# none yet\n._1.jpg\n", "contains no images. Skipped: 1 comment, 1 system debris"),
        ("elsewhere/1.jpg\n", r"elsewhere/1\.jpg does not exist\)\. Check --image-root"),
        ("a/1.jpg\n" * 300 + "a/\0\0\0.jpg\n", "line 301 .* contains NUL bytes"),
    ],
)
def test_invalid_list_is_rejected_with_cause(tmp_path, text, message):
    write_files(tmp_path, FILES | {"x.csv": text.encode()})
    with pytest.raises(UsageError, match=message):
        list_entries(open_source(tmp_path / "x.csv"))


def test_missing_and_duplicate_paths_remain_entries(tmp_path):
    hidden = tmp_path / ".cache/2.jpg"
    lines = f"a/1.jpg\ngone.jpg\na/1.jpg\n{hidden}\na/._1.jpg\n"
    write_files(tmp_path, FILES | {".cache/2.jpg": b"2", "x.txt": lines.encode()})
    source = open_source(tmp_path / "x.txt")
    contents = read_contents(source)
    assert [(image.key, getattr(image.data, "kind", image.data)) for image in contents.fetched] == [
        ("a/1.jpg", b"1"),
        ("gone.jpg", "missing"),
        ("a/1.jpg", b"1"),
        (str(hidden), b"2"),
    ]
    assert contents.skipped == {"system debris": 1}
    assert list_versions(source)["gone.jpg"] == MISSING


def test_listing_uri_list_makes_no_request(tmp_path, bucket, proxy):
    write_files(bucket, FILES)
    rows = "".join(f'"{bucket}/{name}",v{len(name)}\n' for name in FILES)
    (tmp_path / "x.csv").write_text(f"uri,ETag\n{rows}s3://no-such-bucket/1.jpg,v0\n")
    source = open_source(tmp_path / "x.csv", storage_options=StorageOptions())
    proxy.requests.clear()
    assert list_versions(source)[f"{bucket}/a/1.jpg"] == "given:v7"
    assert proxy.requests == source.get_local_paths() == []
    expected = {f"{bucket}/{name}": data for name, data in FILES.items()}
    assert read_contents(source).data == expected | {"s3://no-such-bucket/1.jpg": "missing"}


@pytest.mark.parametrize(
    ("text", "prefix"),
    [
        ("image_id class_id path\n1 1 cat/1.jpg\n2 1 dog/2.jpg\n", ""),
        ("2\nimage_name   item_id  status\ncat/1.jpg   id_1 train\ndog/2.jpg   id_2 query\n", ""),
        ("cat/1.jpg tabby cat\ndog/2.jpg dog\n", ""),
        ("1,cat/1.jpg\n2,dog/2.jpg\n", ""),
        ("/cat/1.jpg 0\n/dog/2.jpg 1\n", "/"),
        ("cat/1\ndog/2\n", ""),
        ("#Image CLASS-ID SPECIES\n#ID: 1:37\ncat/1 1 1 1\ndog/2 2 2 1\n", ""),
        ("id,label\ncat/1,tabby\ndog/2,pug\n", ""),
    ],
)
def test_published_list_layouts_resolve_below_image_root(tmp_path, text, prefix):
    write_files(tmp_path, {"images/cat/1.jpg": b"1", "images/dog/2.jpg": b"2"})
    (tmp_path / "x.txt").write_text(text)
    source = open_source(tmp_path / "x.txt", image_root=tmp_path / "images")
    expected = {f"{prefix}cat/1.jpg": b"1", f"{prefix}dog/2.jpg": b"2"}
    assert read_contents(source).data == expected
    assert {image.key: image.data for image in fetch_keys(source.describe(), expected)} == expected


def test_space_separated_image_and_mask_require_column_option(tmp_path):
    write_files(tmp_path, {"a.jpg": b"image", "a.png": b"mask", "x.txt": b"a.jpg a.png\n"})
    with pytest.raises(UsageError, match="column 1 or 2: choose with --column"):
        open_source(tmp_path / "x.txt")
    assert read_contents(open_source(tmp_path / "x.txt", column="2")).data == {"a.png": b"mask"}


def test_explicit_image_root_applies_to_absolute_paths(tmp_path):
    outside, inside = f"{tmp_path}/a.jpg", f"{tmp_path}/root/b.jpg"
    files = {"a.jpg": b"outside", f"root{outside}": b"a", "root/b.jpg": b"b", "root/d/c.jpg": b"c"}
    write_files(tmp_path, files | {"x.txt": f"{outside}\n{inside}\nC:\\d\\c.jpg\n".encode()})
    source = open_source(tmp_path / "x.txt", image_root=tmp_path / "root")
    assert read_contents(source).data == {outside: b"a", inside: b"b", "C:/d/c.jpg": b"c"}
    assert read_contents(open_source(tmp_path / "x.txt")).data[outside] == b"outside"


def test_stray_quotation_marks_lose_no_row_whose_path_is_a_word(tmp_path):
    images = dict.fromkeys(["cat", "dog", "9f86"], b"x")
    write_files(tmp_path, images | {"x.csv": b'path,title\ncat,"open\ndog,x\n9f86,4"\n'})
    assert read_contents(open_source(tmp_path / "x.csv")).data == images


def test_compressed_list_is_read(tmp_path):
    write_files(tmp_path, FILES | {"x.tsv.gz": gzip.compress(LISTS["tabs.txt"].encode())})
    assert read_contents(open_source(tmp_path / "x.tsv.gz")).data == FILES


STRAY_QUOTES = [
    '"open all night',
    'a cup of 4"',
    '"Hi" he said',
    '"',
    'say "cheese"',
    "plain",
    '""',
]
QUOTED_CAPTIONS = ["two\nlines", "one, two\nthree, four", 'a "b"\n\nc', "see\nb.jpg", "x\ty", "x"]


@pytest.mark.parametrize("is_quoted", [False, True])
@pytest.mark.parametrize("suffix", ["", ".jpg"])
@pytest.mark.parametrize("delimiter", "\t,;")
def test_quotation_marks_in_captions_lose_no_row(tmp_path, delimiter, suffix, is_quoted):
    names = [f"train/{index}{suffix}" for index in range(12)]
    write_files(tmp_path, dict.fromkeys(names, b"x"))
    rng = random.Random(0)
    for _ in range(25):
        column_count = rng.choice([2, 3])
        path_column = rng.randrange(column_count)
        rows = [["title"] * column_count]
        rows += [
            rng.choices(QUOTED_CAPTIONS if is_quoted else STRAY_QUOTES, k=column_count)
            for _ in names
        ]
        for row, path in zip(rows, ["filepath", *names], strict=True):
            row[path_column] = path
        text = io.StringIO()
        if is_quoted:
            csv.writer(text, delimiter=delimiter).writerows(rows)
        else:
            text.writelines(delimiter.join(row) + "\n" for row in rows)
        (tmp_path / "x.csv").write_text(text.getvalue())
        assert list(list_versions(open_source(tmp_path / "x.csv"))) == names, text.getvalue()
