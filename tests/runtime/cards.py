"""GPUs as their drivers would describe them, by compute capability."""

from tilewright.targets.cuda.driver import Device


def _card(name, capability, processors, shared_kib, threads, l2_mib, ghz, gigabytes_per_second):
    memories = (shared_kib - 1) * 1024, shared_kib * 1024, 65536, threads, l2_mib * 2**20
    return Device(
        name, capability, processors, *memories, ghz, gigabytes_per_second * 1e9, 13_000, 1
    )


CARDS = {
    card.compute_capability: card
    for card in (
        _card("T4", 75, 40, 64, 1024, 4, 1.59, 320),
        _card("A100", 80, 108, 164, 2048, 40, 1.41, 1555),
        _card("NVIDIA GeForce RTX 3090", 86, 82, 100, 1536, 6, 1.7, 936),
        _card("L4", 89, 58, 100, 1536, 48, 2.04, 300),
        _card("H100", 90, 132, 228, 2048, 50, 1.98, 3352),
        _card("NVIDIA GeForce RTX 5090", 120, 170, 100, 1536, 96, 2.41, 1792),
    )
}
