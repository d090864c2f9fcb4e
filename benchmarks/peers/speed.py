"""The peers' durations. Imports are local, because each peer is in a different environment."""

import math
import warnings

import numpy as np

from ..measure import measure_seconds

warnings.simplefilter("ignore")


def time_trasgodp(answer_count: int, epsilon: float) -> float:
    from trasgodp.categorical import dp_randomized_response_binary_array as randomize

    # trasgodp rejects numbers, and is fastest on one-character strings.
    answers = np.where(np.random.default_rng(0).random(answer_count) < 0.3, "y", "n")
    flip_probability = 1 / (1 + math.exp(epsilon))

    def estimate_proportion() -> float:
        observed = (randomize(answers, epsilon, "y") == "y").mean()
        return (observed - flip_probability) / (1 - 2 * flip_probability)

    return measure_seconds(estimate_proportion, 15)


def time_pure_ldp(answer_count: int, epsilon: float) -> float:
    from pure_ldp.frequency_oracles import DEClient, DEServer

    answers = (1 + (np.random.default_rng(0).random(answer_count) < 0.3)).tolist()

    def estimate_proportion() -> float:
        server = DEServer(epsilon, 2)
        server.aggregate_all(map(DEClient(epsilon, 2).privatise, answers))
        return server.estimate(2) / answer_count

    return measure_seconds(estimate_proportion)


def time_single_report(
    answers: dict[str, bool], epsilon: float, call_count: int
) -> dict[str, float]:
    """Time each peer's randomizer, excluding its construction. `epsilon` is per answer."""
    import opendp.prelude as dp
    from diffprivlib.mechanisms import Binary

    dp.enable_features("contrib")
    flip_probability = 1 / (1 + math.exp(epsilon))
    randomize_letter = Binary(epsilon=epsilon, value0="n", value1="y").randomise
    randomize_bool = dp.m.make_randomized_response_bool(1 - flip_probability)
    space = dp.bitvector_domain(max_weight=len(answers), size=len(answers)), dp.discrete_distance()
    randomize_bits = dp.m.make_randomized_response_bitvec(*space, f=2 * flip_probability)
    letters = {name: "ny"[answer] for name, answer in answers.items()}
    bits = np.packbits(list(answers.values())).tobytes()
    functions = {
        "diffprivlib": lambda: {name: randomize_letter(value) for name, value in letters.items()},
        "OpenDP": lambda: {name: randomize_bool(value) for name, value in answers.items()},
        "OpenDP's bit vector": lambda: randomize_bits(bits),
    }
    return {name: measure_seconds(call, call_count=call_count) for name, call in functions.items()}


def time_decoding(
    values: list[int], candidate_count: int, epsilon: float, hash_count: int | None
) -> float:
    """Time decoding of all candidates by local hashing (the fast variant if `hash_count`)."""
    from pure_ldp.frequency_oracles import FastLHClient, FastLHServer, LHClient, LHServer

    classes = (FastLHClient, FastLHServer) if hash_count else (LHClient, LHServer)
    options = {"use_olh": True, "index_mapper": int} | ({"k": hash_count} if hash_count else {})
    client, server = (cls(epsilon, candidate_count, **options) for cls in classes)
    reports = list(map(client.privatise, values))
    return measure_seconds(
        lambda: (server.aggregate_all(reports), server.estimate_all(range(candidate_count))), 1
    )
