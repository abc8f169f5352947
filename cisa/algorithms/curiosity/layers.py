"""The three layers of a curious agent: clustering, habituation and interest.

A stimulus is scored before any layer learns from it, so a score depends only on earlier stimuli.
"""

import math
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from cisa.compiled.kernels import inline, kernel
from cisa.records import Array, Row

STANLEY_ALPHA = 1.05  # under constant stimulation, novelty converges to 1 - 1 / STANLEY_ALPHA
NEIGHBOUR_RATE_FACTOR = 0.25  # learning rate of a SOM neighbour, relative to the winner's
WUNDT_SLOPE = 20.0
WUNDT_REWARD_MIDPOINT = 0.4  # the novelty at which the sigmoid is 0.5
WUNDT_PUNISHMENT_MIDPOINT = 0.9
EPSILON = 1e-6


class Clustering(IntEnum):
    KMEANS = 0
    SOM = 1
    SART = 2


class Curiosity(IntEnum):
    NOVELTY = 0
    INTEREST = 1
    CHANGE = 2  # novelty times the squared distance to the previous observation


class AgentParameters(NamedTuple):
    """An agent's hyperparameters. Checkpoints store them in field order."""

    clustering: int
    curiosity: int
    max_centroids: int  # a square number for a SOM
    radius: float  # a stimulus further than this from every centroid creates a new one
    learning_rate: float  # fraction of the distance that the winner moves toward the stimulus
    habituation_tau: float  # Stanley's time constant for a winner, in stimuli
    recovery_tau: float  # the same for all other centroids
    on_events: bool = False  # whether the stimulus is the difference from the previous observation


class AgentState(NamedTuple):
    """An agent's learned state and scratch buffers. Checkpoints store them in field order."""

    centroids: Array  # one per column, so that the distance loop vectorises across centroids
    squared_norms: Array  # of the centroids
    novelty: Array
    centroid_count: Array  # a single element
    previous_observation: Array
    stimulus: Array
    residuals: Array  # the stimulus minus its nearest centroid
    distances: Array


def create_agent_state(parameters: AgentParameters, width: int) -> AgentState:
    """Return the state of an untrained agent for observations with `width` elements."""
    return AgentState(
        centroids=np.zeros((width, parameters.max_centroids), np.float32),
        squared_norms=np.zeros(parameters.max_centroids, np.float32),
        novelty=np.ones(parameters.max_centroids),
        centroid_count=np.zeros(1, np.int64),
        previous_observation=np.zeros(width, np.float32),
        stimulus=np.zeros(width, np.float32),
        residuals=np.zeros(width, np.float32),
        distances=np.zeros(parameters.max_centroids, np.float32),
    )


@inline
def _set_stimulus(parameters: AgentParameters, agent: AgentState, observation: Array) -> float:
    """Set `agent.stimulus`, and return the squared distance to the previous observation."""
    squared_change = 0.0
    for i in range(len(observation)):
        delta = observation[i] - agent.previous_observation[i]
        agent.stimulus[i] = delta if parameters.on_events else observation[i]
        agent.previous_observation[i] = observation[i]
        squared_change += delta * delta
    return squared_change


@inline
def _compute_distances(parameters: AgentParameters, agent: AgentState) -> None:
    """Fill `agent.distances` with the squared Euclidean distance, or SART's mismatch, to each centroid."""
    distances = agent.distances
    centroid_count = agent.centroid_count[0]
    stimulus_norm = 0.0
    for centroid in range(centroid_count):
        distances[centroid] = 0
    for i in range(len(agent.stimulus)):
        value = agent.stimulus[i]
        weights = agent.centroids[i]
        stimulus_norm += value * value
        for centroid in range(centroid_count):
            delta = value - weights[centroid]
            distances[centroid] += delta * delta
    if parameters.clustering == Clustering.SART.value:
        # 1 minus the degree of match, which is the cosine times the ratio of the two norms.
        for centroid in range(centroid_count):
            centroid_norm = agent.squared_norms[centroid]
            denominator = max(2 * stimulus_norm, 2 * centroid_norm, EPSILON)
            distances[centroid] = (distances[centroid] + abs(stimulus_norm - centroid_norm)) / denominator


@inline
def _find_nearest_centroid(agent: AgentState) -> int:
    """Return the centroid with the smallest distance, and set `agent.residuals` relative to it."""
    nearest = 0
    for centroid in range(agent.centroid_count[0]):
        if agent.distances[centroid] < agent.distances[nearest]:
            nearest = centroid
    for i in range(len(agent.residuals)):
        agent.residuals[i] = agent.stimulus[i] - agent.centroids[i, nearest]
    return nearest


@inline
def _move_centroid(agent: AgentState, centroid: int, learning_rate: float) -> None:
    squared_norm = 0.0
    for i in range(len(agent.stimulus)):
        delta = agent.stimulus[i] - agent.centroids[i, centroid]
        # A weight that decayed toward zero indefinitely would become subnormal, which is very slow.
        agent.centroids[i, centroid] += learning_rate * delta if abs(delta) > EPSILON else delta
        squared_norm += agent.centroids[i, centroid] ** 2
    agent.squared_norms[centroid] = squared_norm


@inline
def _add_centroid(parameters: AgentParameters, agent: AgentState) -> int:
    """Create a centroid at the stimulus. At `max_centroids`, replace the one with the highest novelty."""
    centroid: int = agent.centroid_count[0]
    if centroid < parameters.max_centroids:
        agent.centroid_count[0] += 1
    else:
        centroid = 0
        for candidate in range(parameters.max_centroids):
            if agent.novelty[candidate] > agent.novelty[centroid]:
                centroid = candidate
    agent.novelty[centroid] = 1
    _move_centroid(agent, centroid, 1.0)
    return centroid


@inline
def _select_winner(parameters: AgentParameters, agent: AgentState) -> int:
    _compute_distances(parameters, agent)
    nearest = _find_nearest_centroid(agent)
    centroid_count = agent.centroid_count[0]
    is_outside_radius = centroid_count == 0 or agent.distances[nearest] > parameters.radius
    is_full_som = parameters.clustering == Clustering.SOM.value and centroid_count == parameters.max_centroids
    if is_outside_radius and not is_full_som:
        return _add_centroid(parameters, agent)
    return nearest


@inline
def _apply_stanley_model(novelty: float, stimulation: float, tau: float) -> float:
    return novelty + (STANLEY_ALPHA * (1 - novelty) - stimulation) * (1 / tau)


@inline
def _update_centroids(parameters: AgentParameters, agent: AgentState, winner: int) -> None:
    """Move and habituate `winner` and, in a SOM, its grid neighbours. Recover the novelty of the rest."""
    grid_radius = int(parameters.clustering == Clustering.SOM.value)
    grid_width = int(math.sqrt(parameters.max_centroids)) if grid_radius else parameters.max_centroids
    winner_row, winner_column = divmod(winner, grid_width)
    first_column = max(winner_column - grid_radius, 0)
    end_column = min(winner_column + grid_radius + 1, grid_width)
    next_to_recover = 0
    for row in range(max(winner_row - grid_radius, 0), winner_row + grid_radius + 1):
        for column in range(first_column, end_column):
            centroid = row * grid_width + column
            if centroid < agent.centroid_count[0]:
                rate_factor = 1 if centroid == winner else NEIGHBOUR_RATE_FACTOR
                _move_centroid(agent, centroid, parameters.learning_rate * rate_factor)
                novelty = agent.novelty[centroid]
                agent.novelty[centroid] = _apply_stanley_model(novelty, 1, parameters.habituation_tau)
                _recover_novelty(parameters, agent, next_to_recover, centroid)
                next_to_recover = centroid + 1
    _recover_novelty(parameters, agent, next_to_recover, agent.centroid_count[0])


@inline
def _recover_novelty(parameters: AgentParameters, agent: AgentState, start: int, stop: int) -> None:
    for centroid in range(start, stop):
        agent.novelty[centroid] = _apply_stanley_model(agent.novelty[centroid], 0, parameters.recovery_tau)


@inline
def _compute_interest(novelty: float) -> float:
    """Evaluate the Wundt curve, a difference of two sigmoids that peaks at moderate `novelty`."""
    reward = 1 / (1 + math.exp(WUNDT_SLOPE * (WUNDT_REWARD_MIDPOINT - novelty)))
    punishment = 1 / (1 + math.exp(WUNDT_SLOPE * (WUNDT_PUNISHMENT_MIDPOINT - novelty)))
    return reward - punishment


@inline
def present_observation(
    parameters: AgentParameters, agent: AgentState, observation: Row
) -> tuple[float, int]:
    """Score `observation`, then learn from it. Return the curiosity score and the winning centroid."""
    squared_change = _set_stimulus(parameters, agent, observation)
    winner = _select_winner(parameters, agent)
    novelty = agent.novelty[winner]
    _update_centroids(parameters, agent, winner)
    if parameters.curiosity == Curiosity.INTEREST.value:
        return _compute_interest(novelty), winner
    if parameters.curiosity == Curiosity.CHANGE.value:
        return novelty * squared_change, winner
    return novelty, winner


@kernel
def present_batch(parameters: AgentParameters, agent: AgentState, observations: Array, scores: Array) -> None:
    """Present `observations` in order, and write their curiosity scores to `scores`."""
    for i in range(len(observations)):
        scores[i] = present_observation(parameters, agent, observations[i])[0]
