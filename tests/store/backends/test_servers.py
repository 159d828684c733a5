"""Servers as they really are: conditions that fail, old versions that stay, copies that lag."""

import os
import unicodedata
from functools import partial

import pytest

import tracestore as ts
from tests.store.backends.support import beside, parent_of
from tests.store.runs import expected, shown, write
from tracestore.errors import ChainBusyError, RunExistsError, WriteError
from tracestore.store.backends.bucket import folder as buckets
from tracestore.store.backends.paths import location
from tracestore.store.backends.sources import RUN
from tracestore.store.backends.storage import folder_at


def untried(server, bucket="bucket"):
    """A place on a connection that no other test has used."""
    options = server.options()
    options["client_options"]["user_agent"] = os.urandom(8).hex()
    return location(server.new_url(bucket), options)


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ({"ignored": ["If-Match", "If-None-Match"]}, "told only to create"),
        ({"ignored": ["If-Match"]}, "although another version is named"),
        ({"unmatched": '^"', "ignored": ["If-Match"]}, "although another version is named"),
        ({"unmatched": "."}, "refuses to replace"),
    ],
)
def test_a_server_that_does_not_honour_conditions_is_refused(s3, fault, said):
    place = untried(s3)
    s3.behave(**fault)
    for _ in range(2):
        with pytest.raises(WriteError, match=f"{said}.* Without conditional puts"):
            write(place, 1, 3)
    assert not folder_at(parent_of(place)).files()


def test_a_server_that_wants_e_tags_without_quotes(s3, tmp_path):
    place = untried(s3)
    s3.behave(unmatched='^"')
    for mark in (1, 2):  # with no lease, and so no trial until there is something to replace
        local = write(tmp_path, mark, 3, overwrite=True)
        archive = ts.archive(local, beside(place, ".zip"), overwrite=True)
    write(place, 1, 3)
    assert shown(write(place, 1, 5, resume=True)) == expected(1, 5)
    with folder_at(place).claim(RUN), pytest.raises(ChainBusyError):
        folder_at(place).claim(RUN, wait=False).__enter__()
    assert shown(archive) == expected(2, 3) and not folder_at(place).live_claims()


@pytest.mark.parametrize("lost", [10**9, 1, 2, 3, 4])
def test_a_server_is_tried_once_even_if_an_answer_is_lost(server, lost):
    folder = folder_at(untried(server))
    server.behave(lose=lost, only="PUT.*trial", times=1, interval=0)
    for is_first in (True, False):
        with folder.claim(RUN):
            assert any("trial" in each for each in server.requests()) == is_first
    assert folder.files() == ["_tracestore/locks/run"]


def test_a_bucket_that_keeps_old_versions(s3):
    s3.make_versioned("versioned")
    place = write(untried(s3, "versioned"), 1, 3)
    write(place, 1, 5, resume=True)
    for _ in range(2):  # the folder of a dropped group is still listed
        ts.save(place, "extra", {"y": 1})
        ts.drop(place, "extra")
    assert shown(write(place, 2, 4, overwrite=True)) == expected(2, 4)
    assert not folder_at(place).files("extra")


def test_the_source_of_a_copy_stays_until_azure_has_made_it(servers, monkeypatch):
    server = servers("azure")
    (folder := folder_at(untried(server))).put("a", b"draws")
    server.behave(late=2)
    folder.move("a", "b")
    assert folder.files() == ["b"] and folder.read("b") == b"draws"
    server.behave(late=1000)
    monkeypatch.setattr(buckets, "_COPY_SECONDS", 0)
    with pytest.raises(WriteError, match="not finished copying"):
        folder.move("b", "c")
    assert folder.read("b") == b"draws"


def test_a_file_and_a_run_never_share_a_name(place, tmp_path):
    local, options = write(tmp_path / "local", 1, 3), getattr(place, "options", None)
    archive = ts.archive(local, beside(write(place, 2, 2), ".zip"))
    with pytest.raises(RunExistsError, match="is a file"):
        write(archive, 3, 3, resume=True)
    for folder in (place, parent_of(place), f"{place}-backups/"):
        for copy in (ts.archive, partial(ts.export, format="csv")):
            with pytest.raises(RunExistsError, match="is a folder"):
                copy(local, folder, overwrite=True, storage_options=options)
    ts.archive(local, archive, overwrite=True)
    assert shown(archive) == expected(1, 3) and shown(place) == expected(2, 2)


def test_an_upload_with_decomposed_names(servers):
    place = untried(servers("google"))
    with ts.ZarrTrace(place, keep={"mû": "moments"}).writer() as writer:
        writer.append({"é": 1.0, "mû": 1.0})
    for key in (folder := folder_at(place)).files():
        folder_at(beside(place, "-copy")).put(unicodedata.normalize("NFD", key), folder.read(key))
    with ts.ZarrTrace(
        copy := beside(place, "-copy"), resume=True, keep={"mû": "moments"}
    ).writer() as writer:
        writer.append({"é": 2.0, "mû": 2.0})
    assert ts.open(copy).posterior["é"].values.tolist() == [[1, 2]] and ts.verify(copy).ok
    assert "e\u0301" in (names := folder_at(copy).names("posterior")) and "é" not in names
