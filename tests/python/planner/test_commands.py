"""`shardwise autoshard`, `estimate` and `calibrate`."""

import json
import sys
from pathlib import Path

import pytest
from decoder import FREE, Config, Decoder

import shardwise as sw
from launchers import launch

QUICK = ["--seconds", "0.002"]


@pytest.fixture
def graph(cli):
    config = Config(1024, 4096, 12, 16, 16, 64, 32000)
    sw.save(Decoder(config, FREE, None, "bfloat16").model(64, 2048), "graph.json")
    return "graph.json"


def test_the_answer_fits_on_a_screen(cli, graph):
    cluster = ["--cluster", "p800", "--cards", 4, "--memory", 12e9]
    result = cli("autoshard", graph, *cluster, "--stages", 1, "--microbatches", 1)
    assert result.code == 0 and len(result.out.splitlines()) <= 40
    for words in [
        "on 1 node of 4 p800, as mesh",
        "tokens a second, MFU",
        "gap to the bound",
        "optimizer",
        "layer{0..11}.mlp.up.weight",
        "recomputed:\n",
        "data parallel",
        "FSDP + tensor parallel",
        "shardwise calibrate",
    ]:
        assert words in result.out


def test_a_config_is_imported_and_planned(cli):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = {"model_type": "llama", "num_hidden_layers": 2, "vocab_size": 100, **sizes}
    Path("config.json").write_text(json.dumps(config))
    words = ["--cluster", "h100", "--cards", 2, "--batch", 4, "--seq", 16, "-o", "plan.pb"]
    result = cli("autoshard", "config.json", *words)
    assert result.code == 0 and "model.layers.{0..1}.mlp.up_proj.weight" in result.out
    assert sw.verify(sw.load("plan.pb")).ok


def test_a_saved_plan_is_priced_on_another_cluster(cli, graph, schema):
    Path("cluster.json").write_text('{"preset": "a100", "cards": 2}')
    made = cli("autoshard", graph, "--cluster", "cluster.json", "--optimizer", "sgd", "--json")
    schema.validate(plan := json.loads(made.out))
    Path("plan.json").write_text(made.out)
    same, faster = (
        json.loads(cli("estimate", "plan.json", "--json", *words).out)
        for words in ([], ["--cluster", "h200", "--cards", 2])
    )
    assert same["seconds"] == plan["estimate"]["seconds"] > faster["seconds"]
    assert same["memory"]["optimizer"] == 0


def test_a_graph_is_estimated_as_a_training_step_unless_told_otherwise(cli, graph):
    words = ["estimate", graph, "--cluster", "a100", "--mesh", 8, "--json"]
    training, forward = (json.loads(cli(*words, *more).out) for more in ([], ["--forward"]))
    assert training["memory"]["optimizer"] > 0 == forward["memory"]["gradients"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "give --cluster"),
        ("--cluster h100 --cards 2 --memory 1e9", "The least memory that would do is"),
        ("--cluster h100 --flops 0", "flops is 0"),
        ("--cluster h100 --mesh 2x2", "has 4 devices, but the cluster has 8"),
        ("--cluster graph.json", "holds no cluster"),
        ("--cluster h100 --stationary tp=weights", "give the graph one"),
        ("--cluster h100 --forward --optimizer sgd", "leave --optimizer out"),
        ("--cluster h100 -o graph.json", "graph.json"),
    ],
)
def test_refusals_name_their_cause(cli, graph, words, cause):
    result = cli("autoshard", graph, *words.split())
    assert (result.code, result.out) == (2, "") and cause in result.err


def check_measured(path, cards):
    cluster = sw.load(path)
    assert (cluster.nodes, cluster.cards, cluster.flops_efficiency) == (1, cards, 1)
    assert min(cluster.flops, cluster.memory_bandwidth, cluster.link_bandwidth) > 1e3
    for kind in ("all_gather", "reduce_scatter", "all_reduce", "all_to_all"):
        assert kind in cluster.note
    return cluster


def test_calibrate_writes_a_cluster_that_autoshard_takes(cli, graph):
    assert cli("calibrate", "--ranks", 2, "--memory", 64e9, *QUICK).code == 0
    assert check_measured("cluster.json", 2).memory == 64e9
    assert "on 1 node of 2 cards" in cli("autoshard", graph, "--cluster", "cluster.json").out


def test_calibrate_uses_a_launchers_collectives(tmp_path):
    outcome = launch("mpi", 2, [sys.executable, "-m", "shardwise", "calibrate", *QUICK], tmp_path)
    assert outcome.status == 0 and outcome.output.count('"flops"') == 1, outcome.output
    assert "mpi" in check_measured(tmp_path / "cluster.json", 2).note
