"""Random histories of a source and its runs, against a model made of plain dictionaries."""

import random
import shutil

import pyarrow.parquet as pq
import pytest

from tests.support.fake_images import create_fake_proposer
from tests.support.jobs import mark_slow, read_manifest

KEYS = [f"{directory}/{n}.jpg" for directory in ("a", "mount") for n in range(10)]


def read_boxes(paths):
    """Each row as its key and its box's two numbers, which a failed row lacks."""
    rows = (row for path in paths for row in pq.read_table(path).to_pylist())
    return [(row["key"], row["boxes"] and tuple(row["boxes"][0][2:])) for row in rows]


class History:
    def __init__(self, cli, locations, seed):
        self.cli, (self.source, self.output), self.random = cli, locations, random.Random(seed)
        self.files = {}  # By key, a number, or 0 for an empty file.
        self.unmounted = {}
        self.setting = 1
        for key in ["0.jpg", *KEYS[2:-2]]:  # The first is always there.
            self.write_file(key, self.random.randrange(1, 10**6))

    def write_file(self, key, number):
        self.files[key] = number
        (self.source / key).parent.mkdir(parents=True, exist_ok=True)
        (self.source / key).write_text(f"{number:06}" if number else "")

    def edit_source(self):
        key, other = self.random.sample(KEYS, 2)
        step = self.random.choice(["write", "write", "touch", "empty", "rename", "delete", "mount"])
        if step == "mount" and self.unmounted:
            while self.unmounted:
                self.write_file(*self.unmounted.popitem())
        elif step == "mount":
            self.unmounted = {k: self.files.pop(k) for k in KEYS[10:] if k in self.files}
            shutil.rmtree(self.source / "mount", ignore_errors=True)
        elif step == "write" or key not in self.files:
            self.write_file(key, self.random.randrange(1, 10**6))
        elif step in ("touch", "empty"):
            self.write_file(key, self.files[key] if step == "touch" else 0)
        elif step == "rename":
            (self.source / other).parent.mkdir(exist_ok=True)
            (self.source / key).replace(self.source / other)
            self.files[other] = self.files.pop(key)
        else:
            (self.source / key).unlink()
            del self.files[key]

    def read_committed(self):
        if not (self.output / "manifest.json").exists():
            return None, []
        manifest = read_manifest(self.output)
        paths = [self.output / shard["path"] for shard in manifest["shards"]]
        return manifest["parameters"]["max_boxes"], read_boxes(paths)

    def read_retained(self):
        if not (self.output / "manifest.json").exists():
            return set()
        shards = read_manifest(self.output)["retained"]
        return set(read_boxes(self.output / shard["path"] for shard in shards))

    def run_and_check(self):
        get_random = self.random.random
        self.setting = 3 - self.setting if get_random() < 0.15 else self.setting
        limit = self.random.randint(1, 20) if get_random() < 0.25 else None
        prune = get_random() < 0.35
        self.cli.interrupt_after = self.random.choice([None, None, 1, 2])

        shards = set(self.output.glob("shards/*"))
        existing, (setting, committed) = read_boxes(shards), self.read_committed()
        retained = self.read_retained()
        options = ["--overwrite", "--max-boxes", self.setting, "--max-failed", 1]
        options += ["--shard-size", self.random.randint(2, 8)] + ["--prune"] * prune
        options += ["--limit", limit] if limit else []
        message = self.cli("run", self.source, self.output, *options, status=(0, 2, 130))

        # Every key within the limit must be up to date. Beyond it, existing rows are kept.
        keys_within_limit = sorted(self.files)[:limit]
        expected = {
            key: (self.files[key], self.setting) if self.files[key] else None
            for key in keys_within_limit
        }
        assert not {(key, expected[key]) for key in self.cli.computed_keys if expected[key]} & {
            *existing
        }
        assert not {(key, expected[key]) for key in self.cli.computed_keys} & retained
        if self.cli.exit_status:
            assert self.read_committed() == (setting, committed)
            assert shards <= set(self.output.glob("shards/*"))
        else:
            rows = self.read_committed()[1]
            assert sorted(rows, key=str) == sorted(
                read_boxes(self.output.glob("shards/*")), key=str
            )
            assert len(dict(rows)) == len(rows) and expected.items() <= dict(rows).items()
            rows_past_limit = {(key, box) for key, box in rows if key not in expected}
            assert rows_past_limit <= ({*existing} if limit else set())
            assert all(box[1] == self.setting for _, box in rows if box)

            # Without --prune, an image that loses its boxes keeps them in a retained row.
            live, new_retained = {row for row in rows if row[1]}, self.read_retained()
            assert new_retained.isdisjoint(live) and not (prune and new_retained)
            dropped = {(key, box) for key, box in existing if box and key not in dict(live)}
            assert prune or (dropped | retained) - live <= new_retained

        if self.cli.exit_status != 130:
            remaining = {key for key, box in expected.items() if box}
            if limit:
                kept = {key for key, box in existing if box and box[1] == self.setting}
                remaining |= kept - expected.keys()
            # Rows of an unfinished overwrite are abandoned by returning to the old setting.
            abandoned = {k for k, box in existing if box and box[1] != self.setting == setting}
            existing_keys, committed_keys = (
                {key for key, box in part if box} for part in (existing, committed)
            )
            max_fraction = 0 if limit else 0.1
            exceeds_limit = len(existing_keys - remaining | abandoned) > max_fraction * len(
                existing_keys
            )
            exceeds_limit |= len(committed_keys - remaining) > max_fraction * len(committed_keys)
            assert self.cli.exit_status == (2 if exceeds_limit and not prune else 0), message


@pytest.mark.parametrize("seed", [0, 1, *map(mark_slow, range(2, 12))])
def test_random_histories_match_dictionary_model(cli, locations, seed):
    cli.create_proposer = create_fake_proposer
    history = History(cli, locations, seed)
    for _ in range(25):
        history.run_and_check()
        for _ in range(history.random.randint(0, 3)):
            history.edit_source()
