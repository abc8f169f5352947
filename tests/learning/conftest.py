import pytest

from cisa.cli.datasets import Dataset
from cisa.learning.light.adaptation import train_light_models
from cisa.learning.model.costs import load_default_costs
from cisa.learning.model.schema import save_model
from cisa.learning.training.settings import Policy, Settings
from cisa.learning.training.trainer import train_model
from tests.learning.scenarios import LABELS, generate_attack_traffic, write_capture


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """Create a directory with the trained models `model` and `light`, and a test capture, `other.pcap`."""
    directory = tmp_path_factory.mktemp("site")
    (directory / "labels.csv").write_text(LABELS)
    capture = write_capture(directory / "training.pcap", generate_attack_traffic(1))
    write_capture(
        directory / "other.pcap", generate_attack_traffic(2, victim="10.3.0.99", scanner="203.0.113.77")
    )
    table = Dataset(str(capture), directory / "labels.csv").read_labelled_rows()
    save_model(train_model(table, load_default_costs(), Settings()), directory / "model")
    save_model(train_light_models(table, load_default_costs(), Policy())[0], directory / "light")
    return directory
