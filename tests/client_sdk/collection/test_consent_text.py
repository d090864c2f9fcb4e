"""The consent text of one or several collections."""

import math

from support.common import DAP_SETTINGS, MONTHLY, make_collection

from client_sdk.collection import consent_text

LOCAL_REPEATING = MONTHLY | {"epsilon": 1, "budget": 4}


def make_dap_settings(operator):
    return DAP_SETTINGS | MONTHLY | {"helper": DAP_SETTINGS["helper"] | {"operator": operator}}


def test_explain_states_only_whole_report_epsilon_for_shared_mechanism():
    text = make_collection(16, epsilon=2).explain()
    assert "ε = 2:" in text and "45.1% at most" in text and "shared coin" in text
    assert "p =" not in text and text.count("ε") == 1


def test_explain_states_total_privacy_loss():
    assert "ε = 3.8918" in make_collection().explain()
    text = make_collection(epsilon=0.5, budget=5, segments={"os": ["linux"]}, **MONTHLY).explain()
    assert "at most 10 of the 24 months" in text and "at most ε = 5 " in text
    assert "os (linux, other)" in text


def test_explain_discloses_retries_revision_and_headcount():
    text = make_collection(**LOCAL_REPEATING).explain()
    assert "up to 25 times in 90 days" in text and "the revision" in text
    assert "withdraw" not in text
    assert "withdraw" in make_collection(**LOCAL_REPEATING, headcount=True).explain()


def test_explain_states_operator_and_collusion_loss_in_dap_mode():
    text = make_collection(2, **DAP_SETTINGS | MONTHLY).explain()
    assert "helper run by The Example Foundation" in text and "ε = 8, at δ = 10⁻⁹" in text
    assert "collude" in text and f"ε = {2 * math.log(19):.5g}" in text


def test_consent_text_strips_control_characters():
    collection = make_collection({"x": "Fine\x1b[2K\x9b\r\n\u202eSend all"})
    lines = (collection.explain() + collection.summary()).splitlines()
    assert all(line.isprintable() for line in lines)
    assert "Fine [2K    Send all" in collection.explain()


def test_summary_fits_9_lines_of_80_columns():
    attributes = {f"a{n}": "long " * 99 + "x" * 300 for n in range(256)}
    segments = {f"{'s' * 60}{n}": ["a"] for n in range(9)}
    local_settings = LOCAL_REPEATING | {"epsilon": 0.123456}
    for settings in (local_settings, make_dap_settings("Long " * 19 + "Name")):
        summary = make_collection(attributes, segments=segments, **settings).summary()
        lines = summary.splitlines()
        assert len(lines) <= 9 and max(map(len, lines)) <= 80
        assert "privacy cost ε = " in " ".join(lines) and "network address" in summary


def test_summary_truncates_questions_before_cleartext_fields():
    attributes = {f"a{n}": f"Used feature {n}" for n in range(40)}
    segments = {f"segment_number_{n}": ["a"] for n in range(9)}
    collection = make_collection(attributes, segments=segments, **LOCAL_REPEATING)
    text = " ".join(collection.summary().split())
    assert all(field in text for field in [*segments, "the revision"])
    assert f"and {40 - text.count('Used feature')} more." in text


def test_summary_never_truncates_operator():
    operator = "The " + "Internationalization " * 4 + "Fund"
    collection = make_collection(40, **make_dap_settings(operator))
    assert operator in " ".join(collection.summary().split())


def test_summary_leads_with_questions_and_ends_with_epsilon():
    lines = make_collection(**LOCAL_REPEATING).summary().splitlines()
    assert lines[0] == "Asks: Has dark_mode; Has screen_reader."
    assert lines[1].startswith("Never sent: ") and "ε" not in "".join(lines[:-1])
    assert lines[-1].startswith("Off unless you agree. At most 4 reports")


def test_joint_summary_covers_every_collection():
    usage = make_collection(200, **DAP_SETTINGS | MONTHLY, segments={"os": ["linux"]})
    crashes = make_collection(["site"], **DAP_SETTINGS | MONTHLY, name="b", max_events=4)
    summary = consent_text.format_summary([usage, crashes])
    text = " ".join(summary.split())
    assert len(summary.splitlines()) <= 12 and text.count("The Example Foundation") == 1
    assert all(part in text for part in ("Has site", "; os;", "48 reports", "ε = 11.83"))
    assert "Together they cost at most ε = 11.829" in consent_text.format_explanation(
        [usage, crashes]
    )


def test_opening_sentences_name_each_trust_model_without_figures():
    local, dap = make_collection(name="plain"), make_collection(name="shared", **DAP_SETTINGS)
    asked, never_sent, trust, opt_in = consent_text.get_opening_sentences([local, dap])
    assert "Has dark_mode" in asked and "never hold" in never_sent and "opt-in" in opt_in
    assert "plain: Your device" in trust and "shared: Answers are encrypted" in trust
    assert not set("ε%") & set(asked + never_sent + trust + opt_in)


def test_explain_says_that_colluding_servers_read_events():
    collection = make_collection(1, **DAP_SETTINGS | MONTHLY, max_events=4)
    assert "they can read your events" in collection.explain()
    assert f"ε = {2 * 4 * math.log(19):.5g} for all 24" in collection.explain()
