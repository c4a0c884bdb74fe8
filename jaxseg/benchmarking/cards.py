"""Cards that can be compiled for without being present. Their figures are NVIDIA's."""

from typing import NamedTuple


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    cores: int
    lanes: int
    """Float32 units in a core."""
    threads: int
    """Resident on a core."""
    shared_kib: tuple[int, int]
    """The most for a block, and all of a core's."""
    ghz: float
    bandwidth_gb: int
    cache_mib: int
    memory_mib: int

    def description(self) -> str:
        """As XLA's `GpuTargetConfigProto`."""
        return f"""
        platform_name: "CUDA" device_description_str: "{self.name}" dnn_version_info {{ major: 9 minor: 10 }}
        gpu_device_info {{
            driver_version: "12.9.0" runtime_version: "12.9.0"
            cuda_compute_capability {{ major: {self.capability[0]} minor: {self.capability[1]} }}
            core_count: {self.cores} fpus_per_core: {self.lanes} clock_rate_ghz: {self.ghz}
            threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: {self.threads}
            registers_per_block_limit: 65536 registers_per_core_limit: 65536
            block_dim_limit_x: {2**31 - 1} block_dim_limit_y: 65535 block_dim_limit_z: 65535
            shared_memory_per_block: {48 << 10} shared_memory_per_block_optin: {self.shared_kib[0] << 10}
            shared_memory_per_core: {self.shared_kib[1] << 10} l2_cache_size: {self.cache_mib << 20}
            device_memory_size: {self.memory_mib << 20} memory_bandwidth: {self.bandwidth_gb * 10**9}
        }}"""


CARDS = {
    "h100": Card("NVIDIA H100 80GB HBM3", (9, 0), 132, 128, 2048, (227, 228), 1.98, 3352, 50, 81008),
    "a100": Card("NVIDIA A100-SXM4-40GB", (8, 0), 108, 64, 2048, (163, 164), 1.41, 1555, 40, 40339),
    "rtx3060": Card("NVIDIA GeForce RTX 3060", (8, 6), 28, 128, 1536, (99, 100), 1.78, 360, 3, 12036),
    "t4": Card("Tesla T4", (7, 5), 40, 64, 1024, (64, 64), 1.59, 320, 4, 14917),
}
