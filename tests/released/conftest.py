import shutil

import pytest

from tests.released.samples import SAMPLE_DIRECTORY


@pytest.fixture(scope="session")
def daemon_samples(tmp_path_factory):
    """The directory into which `daemon.zip` is extracted."""
    directory = tmp_path_factory.mktemp("daemon_samples")
    shutil.unpack_archive(SAMPLE_DIRECTORY / "daemon.zip", directory)
    return directory


@pytest.fixture(scope="session")
def cluster_samples(tmp_path_factory):
    """The directory into which `cluster.zip` is extracted."""
    directory = tmp_path_factory.mktemp("cluster_samples")
    shutil.unpack_archive(SAMPLE_DIRECTORY / "cluster.zip", directory)
    return directory


@pytest.fixture(scope="session")
def messages(cluster_samples):
    """The payload of each sample message, by name."""
    return {path.name: path.read_bytes() for path in (cluster_samples / "messages").iterdir()}
