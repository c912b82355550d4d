import pytest

import edgeboxes
from tests.support.fake_images import create_fake_proposer


@pytest.fixture
def run_fake(cli):
    """`edgeboxes.run` in this process, for fake images."""
    cli.create_proposer = create_fake_proposer
    return lambda *arguments, **options: edgeboxes.run(
        *arguments, progress=False, executor=cli.create_executor(), **options
    )
