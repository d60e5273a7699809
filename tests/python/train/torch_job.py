"""Trains by plans on 4 ranks, beside the same model in one process. Run it under torchrun."""

import copy
import functools
import os
import weakref
from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch_loops
import transformers as hf
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch_loops import arrays

import shardwise as sw
from effort import THOROUGH
from models import VOCABULARY, tokens
from shardwise._documents import content, to_document
from shardwise._parallelize import runner
from shardwise._parallelize.torch_framework import Torch
from training import MESH, SCHEMES, STEPS, assert_near, plan_by, run_cases, run_stored_graphs

NAMES = ("input_ids", "attention_mask", "labels")
SMALL = {
    "vocab_size": VOCABULARY + 1,
    "initializer_range": 0.2,
    "bos_token_id": 1,
    "eos_token_id": 1,
}
SIZES = {
    "hidden_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
}
HEADS = {"*.[qkv]_proj.weight": "S(0)", "*.o_proj.weight": "S(1)", "*.embed_tokens.weight": "S(0)"}
GPT2 = {"n_embd": 20, "n_layer": 2, "n_head": 5, "n_positions": 9, **SMALL}
MODELS = {
    "llama": (
        lambda: hf.LlamaForCausalLM(hf.LlamaConfig(intermediate_size=21, **SIZES, **SMALL)),
        HEADS
        | {"*.gate_proj.weight": "S(0)", "*.up_proj.weight": "S(0)", "*.down_proj.weight": "S(1)"},
        "model.layers.?",
    ),
    "gpt2": (
        lambda: hf.GPT2LMHeadModel(
            hf.GPT2Config(attn_pdrop=0, embd_pdrop=0, resid_pdrop=0, **GPT2)
        ),
        {
            "*.c_attn.weight": "S(1,split_factor=3)",
            "*.c_attn.bias": "S(0,split_factor=3)",
            "*.c_fc.weight": "S(1)",
            "*.c_proj.weight": "S(0)",
            "*.wte.weight": "S(0)",
        },
        "transformer.h.?",
    ),
    "qwen3_moe": (
        lambda: hf.Qwen3MoeForCausalLM(
            hf.Qwen3MoeConfig(
                moe_intermediate_size=5,
                num_experts=7,
                num_experts_per_tok=2,
                head_dim=4,
                experts_implementation="eager",
                **SIZES,
                **SMALL,
            )
        ),
        HEADS | {"*.gate_up_proj": "S(1,split_factor=2)", "*.experts.down_proj": "S(2)"},
        "model.layers.?",
    ),
}


def once(function):
    """The first rank works it out for all, to save time."""

    @functools.cache
    def shared(*arguments):
        made = [function(*arguments) if dist.get_rank() == 0 else None]
        dist.broadcast_object_list(made)
        return made[0]

    return shared


def batch(seed):
    return dict(zip(NAMES, map(torch.tensor, tokens(np.random.default_rng(seed))), strict=True))


def built(name, seed=0):
    torch.manual_seed(seed)
    return MODELS[name][0]().train()


@once
def graph_of(name):
    return sw.import_model(built(name), batch(0))


def plan_of(name, scheme):
    graph_of(name)  # All ranks take part in that.
    return planned(name, scheme)


@once
def planned(name, scheme):
    graph, (_, split, sequence) = graph_of(name), MODELS[name]
    if scheme == "experts":
        ways = {
            f"model.layers.{i}.mlp.experts{end}": "t@e/t@e"
            for i in "01"
            for end in ("", ".backward")
        }
        layouts = dict.fromkeys(NAMES, "S(0),S(0)") | {"*.experts.*": "S(0),S(0)"}
        return sw.propagate(graph.on(MESH, layouts), strategies=ways, microbatches=2)
    return plan_by(scheme, graph, NAMES, dict(built(name).named_parameters()), split, [sequence])


def parallel(name, scheme, model=None, **options):
    """It imports each model but once, to save time. Each rank's own weights differ."""
    plan = plan_of(name, scheme)
    with mock.patch.object(runner, "graph_of", lambda *_: graph_of(name)):
        return sw.parallelize(model or built(name, dist.get_rank()), plan, **options)


# For the cases that follow the training and do not mind its results.
reused = functools.cache(parallel)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 3e-3, eps=1e-4)


def train(model, optimizer, steps):
    """With clipping, and now and then two batches a step."""
    losses = {}
    for step in steps:
        for seed in range(step, step + 1 + (step % 5 == 0)):
            loss = model(**batch(seed)).loss
            (loss / 2).backward()
        losses[f"loss {step}"] = loss.detach()
        losses[f"norm {step}"] = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    return arrays(losses | model.state_dict())


@once
def alone(name, steps=STEPS):
    model = built(name)
    return train(model, adamw(model), range(steps))


def trains_as_one_process_does(name, scheme):
    model = reused(name, scheme)
    assert all(isinstance(x, DTensor) for x in model.parameters())
    assert_near(train(model, adamw(model), range(STEPS)), alone(name))


def a_checkpoint_loads_whole_and_under_another_plan():
    model = parallel("gpt2", "tensor and sequence")
    optimizer = adamw(model)
    saved = train(model, optimizer, range(2))
    dcp.save(
        dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True)),
        checkpoint_id="saved",
    )
    expected = {name: x for name, x in alone("gpt2", 4).items() if name[-2:] not in (" 0", " 1")}
    for other in (
        built("gpt2", 9),
        parallel("gpt2", "fully sharded"),
        parallel("gpt2", "tensor and sequence"),
    ):
        optimizer = adamw(other)
        state = dict(zip(("model", "optimizer"), get_state_dict(other, optimizer), strict=True))
        dcp.load(state, checkpoint_id="saved")
        set_state_dict(
            other, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        assert_near(train(other, optimizer, range(2, 4)), expected)

    # In place, with no load_state_dict; and from whole tensors.
    dcp.load({"model": other.state_dict()}, checkpoint_id="saved")
    assert other(**batch(0)).loss == model(**batch(0)).loss
    assert_near(arrays(other.state_dict()), {name: saved[name] for name in other.state_dict()}, 0)
    assert_near(
        arrays(other.transformer.h[0].state_dict()),
        {name[16:]: x for name, x in saved.items() if ".h.0." in name},
        0,
    )
    other.load_state_dict(built("gpt2").state_dict())
    assert_near(arrays(other.state_dict()), arrays(built("gpt2").state_dict()), 0)


def a_model_on_the_meta_device_is_filled_from_files():
    for name, scheme in [("qwen3_moe", "tensor and sequence"), ("gpt2", "fully sharded")]:
        whole = built(name)
        whole.save_pretrained(name, max_shard_size=9000)
        dcp.save({"model": whole.state_dict()}, checkpoint_id=f"{name}.dcp")
        for path in (name, f"{name}.dcp"):
            with torch.device("meta"):
                empty = built(name)
            with pytest.raises(ValueError, match="has no values; give weights="):
                parallel(name, scheme, empty)
            model = parallel(name, scheme, empty, weights=path)
            assert_near(arrays(model.state_dict()), arrays(whole.state_dict()), 0)
            assert model(**batch(0)).loss.item() == pytest.approx(
                whole(**batch(0)).loss.item(), 1e-5
            )
    with pytest.raises(ValueError, match=r"weights: gpt2 has no model\.embed_tokens\.weight"):
        parallel("llama", "data", weights="gpt2")


def dropout_draws_anew_and_eval_turns_it_off():
    torch.manual_seed(0)
    whole = hf.GPT2LMHeadModel(hf.GPT2Config(**GPT2)).double().train()
    graph, (_, split, sequence) = sw.import_model(whole, batch(0)), MODELS["gpt2"]
    plan = plan_by(
        "tensor and sequence", graph, NAMES, dict(whole.named_parameters()), split, [sequence]
    )
    model = sw.parallelize(copy.deepcopy(whole), plan)
    losses = torch.stack([model(**batch(0)).loss.detach() for _ in range(3)])
    dist.all_gather(every := [losses.clone() for _ in range(4)], losses)
    assert len({*losses.tolist()}) == 3 and all(torch.equal(losses, one) for one in every)
    assert_gradient_is_the_slope(model, lambda: model(**batch(0)).loss)
    with torch.no_grad():
        loss = model.eval()(**batch(1)).loss
    assert not loss.requires_grad and loss.item() == pytest.approx(
        whole.eval()(**batch(1)).loss.item(), 1e-6
    )
    assert model.train()(**batch(1)).loss != loss


def assert_gradient_is_the_slope(model, loss):
    """With the masks held, it is so only if both passes draw alike."""
    draw = model._runner.draw
    loss().backward()
    square = sum(x.grad.full_tensor().square().sum() for x in model.parameters())
    ends = []
    with torch.no_grad():
        for step in (1e-3, -2e-3, 1e-3):
            for x in model.parameters():
                x.add_(x.grad, alpha=step / square.sqrt().item())
            model._runner.draw = draw
            ends.append(loss().item())
    assert (ends[0] - ends[1]) / 2e-3 == pytest.approx(square.sqrt().item(), 2e-3)


def half_types_and_the_fused_norm_of_cards_give_the_gradients():
    whole, inputs = built("llama"), batch(0)
    whole(**inputs).loss.backward()
    expected = arrays({name: x.grad for name, x in whole.named_parameters()})
    for dtype, tolerance in [(torch.float32, 1e-4), (torch.bfloat16, 0.1)]:
        model = built("llama").to(dtype)
        graph = sw.import_model(
            model, inputs, mesh=sw.Mesh([4]), layouts={"*s": "S(0)", "*.weight": "R"}
        )
        with (
            mock.patch.object(runner, "graph_of", return_value=graph),
            mock.patch.object(Torch, "fuses_rms_norm", return_value=True),
        ):
            model = sw.parallelize(model, sw.propagate(graph, microbatches=2))
        model(**inputs).loss.backward()
        assert_near(
            arrays({name: x.grad.float() for name, x in model.named_parameters()}),
            expected,
            tolerance,
        )


class Small(nn.Module):
    def __init__(self, activation=torch.relu, width=7):
        super().__init__()
        self.up, self.norm, self.down = (
            nn.Linear(5, width),
            nn.BatchNorm1d(width),
            nn.Linear(width, 3),
        )
        self.unused, self.activation = nn.Linear(2, 2), activation

    def forward(self, x, factor=1.0):
        hidden = self.activation(self.norm(self.up(x)))
        return self.down(hidden) * factor, hidden.argmax(1)


def small_plan(mesh=MESH, **layouts):
    torch.manual_seed(0)
    model, x = Small(), torch.randn(6, 5, requires_grad=True)
    graph = sw.import_model(model, [x], mesh=mesh, layouts=layouts or None)
    return model, x, sw.propagate(graph, backward=True)


def outputs_inputs_and_buffers_follow_the_model():
    layouts = {
        "x": "S(0),R",
        "out0": "S(0),S(1)",
        "up.weight": "S(0,order=1),S(0,order=0)",
        "norm.running_var": "R,S(0)",
        "down.weight": "R,S(1)",
    }
    whole, x, plan = small_plan(**layouts)
    model = sw.parallelize(copy.deepcopy(whole), plan)
    found = []
    for one in (whole, model):
        given = x.detach().requires_grad_()
        y, places = one(given)
        (y * y).sum().backward()
        made = {
            "y": y,
            "places": places,
            "x": given.grad,
            "down": one.down.weight.grad,
            "eval": one.eval()(x)[0],
        }
        found.append(arrays(made | one.state_dict()))
    assert isinstance(y, DTensor) and model.unused.weight.grad is None
    assert_near(*found)
    with pytest.raises(RuntimeError, match="has run, and has freed"):
        (y * y).sum().backward()


def a_shard_of_the_batch_does_as_well_as_the_whole():
    model = parallel("llama", "data")
    mesh, placements = sw.to_torch(
        plan_of("llama", "data").given["labels"], model.lm_head.weight.device_mesh
    )
    shards = {name: distribute_tensor(x, mesh, placements) for name, x in batch(0).items()}
    assert model(**shards).loss == model(**batch(0)).loss


def what_does_not_fit_the_plan_is_refused_before_any_collective():
    model, x, plan = small_plan()
    graph = sw.import_model(model, [x])
    staged = sw.autoshard(graph, sw.Cluster("a100", cards=4), stages=2, microbatches=1)
    other = small_plan(x="S(0),R")[2] if dist.get_rank() == 2 else plan
    with CommDebugMode() as counted:
        for refused, message in [
            (
                (Small(width=8), plan),
                r"'up.weight' is weight float32\[8, 5\] in the model, but weight float32\[7, 5\]",
            ),
            ((Small(torch.tanh), plan), r"another model.* is tanh\(norm\) in the model"),
            ((Small(torch.tanh if dist.get_rank() == 3 else torch.relu), plan), "another model"),
            ((model, small_plan(sw.Mesh([2]))[2]), "for 2 ranks, but the world size is 4"),
            ((model, small_plan(sw.Mesh([4], process_ids=[1, 0, 2, 3]))[2]), "the ranks in order"),
            ((model, other), "rank 2 and rank 0 hold different plans"),
            ((model, staged), "2 pipeline stages"),
        ]:
            with pytest.raises(ValueError, match=message):
                sw.parallelize(*refused)
    assert counted.get_total_counts() == 0 and not isinstance(model.up.weight, DTensor)
    model = sw.parallelize(model, plan)
    with CommDebugMode() as counted:
        for arguments, message in [
            ([x[:4]], r"takes x as float32\[6, 5\], the whole batch, but it is float32\[4, 5\]"),
            ([x.double()], r"but it is float64\[6, 5\]"),
            ([x, x], "no input 'factor'"),
            ([x[: 6 - dist.get_rank() // 3]], r"but it is float32\[5, 5\]"),
            ([x + dist.get_rank()], "rank 1 and rank 0 hold different batches"),
            ([x, 2.0], "or for other arguments"),
        ]:
            with pytest.raises(ValueError, match=message):
                model(*arguments)
    assert counted.get_total_counts() == 0


class Watch(TorchDispatchMode):
    """The calls of PyTorch in order, and the peak of the memory that they make."""

    def __init__(self):
        super().__init__()
        self.calls, self.held, self.peak = [], {}, 0

    def hold(self, tensors):
        for x in filter(torch.is_tensor, tree_leaves(tensors)):
            storage = (x._local_tensor if isinstance(x, DTensor) else x).untyped_storage()
            if storage._cdata not in self.held:
                self.held[storage._cdata] = storage.nbytes()
                weakref.finalize(storage, self.held.pop, storage._cdata)
        self.peak = max(self.peak, sum(self.held.values()))

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        made = op(*args, **kwargs or {})
        self.hold(made)
        name = op.__name__.partition(".")[0]
        self.calls.append((name, received(name, args, made)))
        return made


def received(name, args, made):
    """The bytes that a collective takes in from other ranks."""
    if name == "all_gather_into_tensor":
        return made.nbytes - args[0].nbytes
    if name == "reduce_scatter_tensor":
        return args[0].nbytes - made.nbytes
    if name in ("all_reduce", "all_to_all_single"):
        group = dist.distributed_c10d._resolve_process_group(args[-1])
        if name == "all_reduce":
            return 2 * (group.size() - 1) * -(-made.numel() // group.size()) * made.itemsize
        return made.nbytes - args[1][group.rank()] * made.itemsize
    return None


LOWERED = {
    "all_gather": "all_gather_into_tensor",
    "reduce_scatter": "reduce_scatter_tensor",
    "all_reduce": "all_reduce",
}
LOWERED |= dict.fromkeys(["all_to_all", "permute", "exchange", "dispatch"], "all_to_all_single")


def read_steps(plan):
    """Without those that lead to no output."""
    fields = content(to_document(plan))
    read = set(fields["output_slots"])
    for step, wiring in zip(plan.steps[::-1], fields["steps"][::-1], strict=True):
        if wiring["writes"] in read:
            read.update(wiring["reads"])
            yield step


def the_collectives_are_the_plans():
    for name, scheme in TRAINED:
        model, plan = reused(name, scheme), plan_of(name, scheme)
        steps = [
            step for step in read_steps(plan) if step.kind in LOWERED for _ in range(step.repeats)
        ]
        model(**batch(0))  # The first call after `state_dict` may have one more.
        with CommDebugMode() as counted:
            model(**batch(0)).loss.backward()
        counts = {op.__name__: count for op, count in counted.get_comm_counts().items()}
        assert counts == Counter(LOWERED[s.kind] for s in steps), (
            scheme,
            counts,
            Counter(s.kind for s in steps),
        )
        with Watch() as watch:
            model(**batch(0)).loss.backward()
        calls = [call for call in watch.calls if call[1] is not None]
        dist.all_reduce(most := torch.tensor([size for _, size in calls]), dist.ReduceOp.MAX)
        for kind in {*LOWERED.values()}:
            own = [step for step in steps if LOWERED[step.kind] == kind]
            moved = sum(
                size for (call, _), size in zip(calls, most.tolist(), strict=True) if call == kind
            )
            if any(step.kind == "dispatch" for step in own):
                assert moved <= sum(step.worst_bytes for step in own)
            else:
                assert sum(step.comm_bytes for step in own) <= moved <= sum(map(padded, own)), (
                    scheme,
                    kind,
                )


def padded(step):
    """Its bytes if every shard were as large as the largest."""
    count = np.prod([step.source.mesh.shape[axis] for axis in step.axes])
    spec = step.source if step.kind == "all_gather" else step.target
    largest, size = np.prod(spec.local_shape(0)), np.dtype(spec.dtype).itemsize
    if step.kind == "all_reduce":
        return 2 * (count - 1) * -(-largest // count) * size
    return (
        (count - 1) * max(largest, 1) * size
        if step.kind in ("all_gather", "reduce_scatter")
        else step.comm_bytes
    )


def weights_travel_while_products_run():
    model = reused("llama", "fully sharded")
    with Watch() as watch:
        model(**batch(0)).loss.backward()
    under_way, hidden = [], Counter()
    for name, _ in watch.calls:
        if name in LOWERED.values():
            under_way.append([name, False])
        elif name == "wait_tensor":
            hidden[tuple(under_way.pop(0))] += 1
        elif name in ("mm", "bmm") or "attention" in name:
            under_way = [[kind, True] for kind, _ in under_way]
    # The first gathers and the last reductions have no product to hide behind.
    for kind in ("all_gather_into_tensor", "reduce_scatter_tensor"):
        assert hidden[kind, True] > 15 and hidden[kind, False] <= 4, hidden


def the_peak_of_memory_is_the_estimates():
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 128,
        "intermediate_size": 384,
        "num_attention_heads": 4,
        "num_hidden_layers": 4,
    }
    whole = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=500, **sizes)).train()
    ids = torch.randint(500, (8, 64))
    inputs = {"input_ids": ids, "labels": ids}
    graph = sw.import_model(
        whole, inputs, mesh=sw.Mesh([4]), layouts={"input_ids": "S(0)", "*.weight": "S(0)"}
    )
    for recompute in (False, "model.layers.*"):
        plan = sw.autoshard(graph, sw.Cluster("a100", cards=4), recompute=recompute, microbatches=1)
        assert (plan.estimate.time["recomputation"] > 0) == bool(recompute)
        with mock.patch.object(runner, "graph_of", lambda *_: graph):
            model = sw.parallelize(copy.deepcopy(whole), plan)
        optimizer = adamw(model)
        model(**inputs).loss.backward()
        optimizer.step()
        with Watch() as watch:
            watch.hold([[x, x.grad, optimizer.state[x]] for x in model.parameters()])
            model(**inputs).loss.backward()
            optimizer.step()
        dist.all_reduce(peak := torch.tensor(watch.peak), dist.ReduceOp.MAX)
        assert peak.item() == pytest.approx(plan.estimate.memory_bytes, 0.1)


class Mixed(nn.Module):
    """It has a kernel that is traced, one that looks at values, and one that draws."""

    def __init__(self):
        super().__init__()
        self.table, self.up, self.down = (
            nn.Embedding(VOCABULARY, 6),
            nn.Linear(6, 9),
            nn.Linear(9, VOCABULARY),
        )

    def forward(self, input_ids, attention_mask, labels):
        hidden = nn.functional.dropout(self.up(self.table(input_ids)).sort().values, 0.2)
        logits = self.down(hidden * attention_mask[..., None])
        return {"loss": nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())}


def it_compiles_as_one_graph_with_the_same_collectives():
    whole = Mixed()
    plan = plan_by(
        "fully sharded",
        sw.import_model(whole, batch(0)),
        NAMES,
        dict(whole.named_parameters()),
        {},
        [],
    )
    found = []
    for compiles in (False, True):
        torch.manual_seed(0)
        compiled = sw.parallelize(Mixed(), plan)
        if compiles:
            compiled.compile(
                backend=os.environ.get("SHARDWISE_COMPILER", "aot_eager"), fullgraph=True
            )
        found.append(train(compiled, adamw(compiled), range(3)))
    assert_near(*found)
    with torch.profiler.profile() as profile:
        compiled(**batch(0)).loss.backward()
    counts = {
        x.key.partition("::")[2].rstrip("_"): x.count  # Inductor reduces in place.
        for x in profile.key_averages()
        if "c10d_functional" in x.key
    }
    assert counts.pop("wait_tensor") and counts == Counter(
        LOWERED[s.kind] for s in plan.steps if s.kind in LOWERED
    ), counts


SAMPLE = {
    "llama": ["fully sharded", "searched"],
    "gpt2": ["data", "tensor and sequence"],
    "qwen3_moe": ["experts"],
}
TRAINED = [
    (name, scheme)
    for name in MODELS
    for scheme in SCHEMES + ["experts"] * (name == "qwen3_moe")
    if THOROUGH or scheme in SAMPLE[name]
]
CASES = {", ".join(one): functools.partial(trains_as_one_process_does, *one) for one in TRAINED}
CASES["random graphs"] = lambda: run_stored_graphs(Torch())
CASES |= {
    case.__name__: case
    for case in [
        outputs_inputs_and_buffers_follow_the_model,
        a_shard_of_the_batch_does_as_well_as_the_whole,
        what_does_not_fit_the_plan_is_refused_before_any_collective,
        a_checkpoint_loads_whole_and_under_another_plan,
        a_model_on_the_meta_device_is_filled_from_files,
        dropout_draws_anew_and_eval_turns_it_off,
        half_types_and_the_fused_norm_of_cards_give_the_gradients,
        the_collectives_are_the_plans,
        weights_travel_while_products_run,
        the_peak_of_memory_is_the_estimates,
        it_compiles_as_one_graph_with_the_same_collectives,
        *torch_loops.CASES,
    ]
}

if __name__ == "__main__":
    hf.logging.disable_progress_bar()
    dist.init_process_group("gloo")
    run_cases(CASES, dist.get_rank(), dist.barrier)
    dist.destroy_process_group()
