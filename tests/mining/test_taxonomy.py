"""Auto-focus that is guided by the attack taxonomy."""

import numpy as np
import pytest
from typer import BadParameter

from cisa.cli.mining_options import build_search
from cisa.errors import CisaError
from cisa.learning.mining.auto import Traffic, run_auto_focus
from cisa.learning.mining.patterns import SearchSettings
from cisa.learning.mining.taxonomy import find_taxon, plan_searches
from cisa.learning.model.costs import load_default_costs
from cisa.synthetic.office import generate_office_traffic, generate_password_guessing
from tests.mining.scenarios import build_events

GUIDED_SEARCH = SearchSettings(use_taxonomy=True)


@pytest.mark.parametrize(
    ("class_name", "expected"),
    [
        ("port_scan", "port_scan"),
        ("PartOfAHorizontalPortScan", "ip_scan"),
        ("ip_and_port_scan", "probe"),
        ("syn_flood", "dos"),
        ("DoS Hulk", "dos"),
        ("SSH-Patator", "brute_force"),
        ("r2l", "access"),
        ("C&C-HeartBeat", "beacon"),
        ("botnet", "command_and_control"),
        ("dossier", None),
    ],
)
def test_class_name_maps_to_the_most_specific_taxon(class_name, expected):
    taxon = find_taxon(class_name)
    assert (taxon and taxon.name) == expected


def test_category_has_the_foci_of_its_types_and_an_unknown_class_has_the_default():
    searches = plan_searches(["probe", "port_scan", "ip_scan", "other"], GUIDED_SEARCH)
    assert searches["probe"].foci == searches["port_scan"].foci + searches["ip_scan"].foci
    assert searches["other"].foci == SearchSettings().foci
    assert plan_searches(["probe"], SearchSettings()) == {"probe": SearchSettings()}


def test_taxonomy_finds_a_beacon_that_is_too_slow_for_the_default_windows():
    rng = np.random.default_rng(0)
    normal = Traffic("normal", build_events(generate_office_traffic(rng, 400, 20_000)), 3)
    beacon = generate_password_guessing(rng, "10.1.0.66", "198.51.100.7", 0, 100, 200)
    sample = Traffic("sample", build_events(generate_office_traffic(rng, 400, 20_000), beacon), 3)

    def find_definitions(search):
        costs = load_default_costs()
        return run_auto_focus(
            sample, normal, lambda _: None, "beacon", {}, search, costs
        ).selected_definitions

    definitions = find_definitions(GUIDED_SEARCH).values()
    assert definitions
    assert all(item.same == ("src_host", "dst_host") and item.seconds >= 600 for item in definitions)
    with pytest.raises(CisaError, match="no pattern that the baseline lacks"):
        find_definitions(SearchSettings())


def test_taxonomy_excludes_an_explicit_search():
    with pytest.raises(BadParameter, match="--taxonomy cannot be combined"):
        build_search(None, None, [5.0], 0.01, 0.5, use_taxonomy=True)
