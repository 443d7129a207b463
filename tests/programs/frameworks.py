"""Two ranks under a real framework, with no launcher's variables: `frameworks.py NAME PORT`.

Each says which it is in a range.
"""

import multiprocessing
import os
import sys

import gputrace

ADDRESS = f"127.0.0.1:{sys.argv[2]}"


def say(rank):
    with gputrace.range(f"I am {rank}"):
        pass


def jax_rank(rank):
    import jax

    jax.distributed.initialize(
        ADDRESS, 2, rank, coordinator_bind_address=ADDRESS, cluster_detection_method="deactivate"
    )
    say(jax.process_index())


def vllm_rank(rank):
    """Each is the only worker of its replica, so only data parallelism makes one of them rank 1."""
    from vllm.config import ParallelConfig, VllmConfig, set_current_vllm_config
    from vllm.distributed import get_world_group, init_distributed_environment

    config = VllmConfig.__new__(VllmConfig)
    config.model_config = None
    config.parallel_config = ParallelConfig(data_parallel_size=2, data_parallel_rank=rank, data_parallel_size_local=2)
    config.parallel_config._data_parallel_master_port_list = [int(sys.argv[2])]
    with set_current_vllm_config(config):
        init_distributed_environment(1, 0, f"tcp://{ADDRESS}", local_rank=rank, backend="gloo")
    say(get_world_group().rank)


def lightning():
    import lightning
    import torch

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)

        def on_train_start(self):
            say(self.global_rank)

        def training_step(self, batch):
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, barebones=True)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(6, 2)))


def ray():
    from pathlib import Path

    import ray.train.torch
    import torch

    def train():
        model = ray.train.torch.prepare_model(torch.nn.Linear(2, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with gputrace.range(f"I am {ray.train.get_context().get_world_rank()}"):
            pass
        for _ in range(3):
            model(torch.ones(2)).sum().backward()
            optimizer.step()

    # Without this file it asks each cloud's metadata service where it is, even with its statistics off.
    (Path.home() / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    ray.init(num_cpus=3, include_dashboard=False, object_store_memory=100 << 20)
    ray.train.torch.TorchTrainer(train, scaling_config=ray.train.ScalingConfig(num_workers=2)).fit()
    ray.shutdown()


def mindspore_rank(rank):
    """With no MS_NODE_ID, the scheduler gives out the ranks."""
    import mindspore.communication as communication

    role = "MS_WORKER" if rank < 2 else "MS_SCHED"
    variables = {"MS_SCHED_HOST": "127.0.0.1", "MS_SCHED_PORT": sys.argv[2], "MS_WORKER_NUM": "2", "MS_ROLE": role}
    os.environ.update(variables, MS_WORKER_IP="127.0.0.1")
    communication.init("mccl")
    if rank < 2:
        say(communication.get_rank())


if __name__ == "__main__":
    if sys.argv[1] in globals():
        sys.exit(globals()[sys.argv[1]]())
    spawn = multiprocessing.get_context("spawn")
    ranks = [
        spawn.Process(target=globals()[f"{sys.argv[1]}_rank"], args=(rank,))
        for rank in range(2 + (sys.argv[1] == "mindspore"))
    ]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    sys.exit(any(rank.exitcode for rank in ranks))
