"""Parameters of the paper's four agents and of `kmeans-c`, tuned on the first 500,000 KDD Cup records."""

from cisa.algorithms.curiosity.layers import AgentParameters, Clustering, Curiosity


def _build_parameters(
    clustering: Clustering, curiosity: Curiosity, max_centroids: int, radius: float, recovery_tau: float
) -> AgentParameters:
    return AgentParameters(
        clustering=clustering.value,
        curiosity=curiosity.value,
        max_centroids=max_centroids,
        radius=radius,
        learning_rate=0.05,
        habituation_tau=3.3,
        recovery_tau=recovery_tau,
    )


AGENTS = {
    "som-i": _build_parameters(Clustering.SOM, Curiosity.INTEREST, 144, radius=12.0, recovery_tau=200.0),
    "som-n": _build_parameters(Clustering.SOM, Curiosity.NOVELTY, 144, radius=12.0, recovery_tau=30.0),
    "kmeans-n": _build_parameters(Clustering.KMEANS, Curiosity.NOVELTY, 64, radius=12.0, recovery_tau=100.0),
    "sart-n": _build_parameters(Clustering.SART, Curiosity.NOVELTY, 64, radius=0.35, recovery_tau=100.0),
    "kmeans-c": _build_parameters(Clustering.KMEANS, Curiosity.CHANGE, 64, radius=12.0, recovery_tau=300.0),
}


def get_agent_parameters(name: str, *, on_events: bool = False) -> AgentParameters:
    """Look up the agent called `name`, ignoring case. Raise `ValueError` if there is none."""
    if name.lower() not in AGENTS:
        raise ValueError(f"no agent is named {name!r}; valid names are {', '.join(AGENTS)}")
    return AGENTS[name.lower()]._replace(on_events=on_events)
