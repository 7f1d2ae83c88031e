import json

import reelcache
from tests.features.stores import files_of, fill


def by_name(result):
    return {check["name"]: check for check in result["checks"]}


def test_doctor_checks_the_machine_and_leaves_the_store_as_it_was(tmp_path, cli):
    fill(tmp_path, "a")
    before = files_of(tmp_path)
    checks = by_name(json.loads(cli("doctor", tmp_path, "--json").stdout))
    assert {checks[name]["status"] for name in ("torch", "decoder", "cache", "store")} == {"ok"}
    assert "motion" in checks["recipe mcr"]["detail"]  # its checkpoint never downloads by itself
    assert files_of(tmp_path) == before


def test_doctor_reports_a_cache_and_a_store_that_cannot_be_used(tmp_path, monkeypatch):
    (tmp_path / "notes.txt").write_text("mine")
    monkeypatch.setenv("REELCACHE_CACHE", str(tmp_path / "notes.txt" / "cache"))
    result = reelcache.doctor(tmp_path)
    assert not result["ok"]
    assert by_name(result)["cache"]["status"] == by_name(result)["store"]["status"] == "problem"


def test_doctor_names_a_card_that_torch_has_no_kernels_for(simulated):
    assert by_name(reelcache.doctor())["gpu 0"]["status"] == "ok"
    simulated.machine.capability = (6, 1)
    check = by_name(reelcache.doctor())["gpu 0"]
    assert check["status"] == "problem"
    assert "is sm_61" in check["detail"] and "sm_90" in check["detail"]
