import csv

import pytest

from perfmodel.spec.errors import InvalidJob
from perfmodel.spec.gpus import all_gpus, cards_meant, find_gpu, gpu_of
from perfmodel.spec.job import Hardware

SPELLINGS = {
    "H100": ["h100-80gb", "H100 SXM5", "NVIDIA H100 80GB HBM3", "DGX-H100", "h100_80g", "H100SXM"],
    "H100-PCIe": ["NVIDIA H100 PCIe", "H100 PCI-E 80 GB"],
    "H100-NVL": ["NVIDIA H100 NVL", "h100-94gb"],
    "A100-80GB": ["NVIDIA A100-SXM4-80GB", "a100 80g", "A100_80GB", "a10080gb", "A100 (80 GB)"],
    "A100-40GB": ["NVIDIA A100-SXM4-40GB", "A100 40GiB"],
    "A100-PCIe-80GB": ["NVIDIA A100 80GB PCIe", "NVIDIA-A100-80GB-PCIe"],
    "A100-PCIe-40GB": ["NVIDIA A100-PCIE-40GB"],
    "A800-80GB": ["NVIDIA A800-SXM4-80GB", "A800"],
    "V100-16GB": ["Tesla V100-SXM2-16GB"],
    "V100-32GB": ["Tesla V100-SXM3-32GB", "Tesla V100-SXM2-32GB-LS"],
    "V100S": ["Tesla V100S-PCIE-32GB"],
    "P100": ["Tesla P100-PCIE-16GB"],
    "T4": ["Tesla T4"],
    "A10": ["NVIDIA A10"],
    "A10G": ["NVIDIA A10G", "a10g 24gb"],
    "L4": ["NVIDIA L4"],
    "L40S": ["NVIDIA L40S", "l40s-48gb"],
    "RTX 2080 Ti": ["NVIDIA GeForce RTX 2080 Ti", "2080ti", "RTX-2080-Ti"],
    "RTX 3090": ["rtx3090", "3090", "GeForce RTX™ 3090", "RTX 3090 24G"],
    "RTX 4070 Ti SUPER": ["NVIDIA GeForce RTX 4070 Ti SUPER"],
    "RTX 4090 D": ["NVIDIA GeForce RTX 4090 D", "4090d"],
    "TITAN RTX": ["NVIDIA TITAN RTX"],
    "RTX A6000": ["NVIDIA RTX A6000", "A6000"],
    "RTX 6000 Ada": ["NVIDIA RTX 6000 Ada Generation", "A6000 Ada", "rtx6000ada"],
    "RTX PRO 6000": ["NVIDIA RTX PRO 6000 Blackwell Server Edition", "rtxpro6000"],
    "RTX PRO 6000 Max-Q": ["NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition"],
    "H20": ["NVIDIA H20"],
    "H20-141GB": ["NVIDIA H20-3e"],
    "H200": ["NVIDIA H200", "H200 141GB HBM3e"],
    "GH200": ["NVIDIA GH200 480GB", "NVIDIA GH200 120GB", "GH200 [96GB]"],
    "GH200-144GB": ["NVIDIA GH200 144G HBM3e"],
    "B300": ["NVIDIA B300 SXM6 AC"],
    "GB200": ["NVIDIA GB200", "GB200 NVL72"],
    "MI250": [
        "AMD Instinct MI250X/MI250",
        "AMD_Instinct_MI250",
        "Aldebaran/MI200 [Instinct MI250X/MI250]",
    ],
    "MI300X": ["AMD Instinct MI300X OAM", "AMD Instinct MI300X VF", "MI-300X"],
    "RX 7900 XTX": ["Radeon RX 7900 XTX"],
    "MI100": ["Arcturus GL-XL [AMD Instinct MI100]", "Arcturus GL-XL [Instinct MI100]"],
    "MI210": ["Advanced Micro Devices, Inc. [AMD/ATI] Aldebaran/MI200 [Instinct MI210] (rev 02)"],
    "MI325X": ["Aqua Vanjaram [Instinct MI325X] [1002:74a5]"],
    "GB10": ["NVIDIA GB10", "DGX Spark", "NVIDIA DGX Spark (GB10)", "GB20B [GB10]"],
    "RTX PRO 4500": ["NVIDIA RTX PRO 4500 Blackwell"],
    "RTX PRO 5000": ["NVIDIA RTX PRO 5000 Blackwell", "RTX PRO 5000 48GB"],
    "RTX PRO 5000 72GB": ["NVIDIA RTX PRO 5000 72GB Blackwell"],
    "RTX 4090 Laptop": [
        "NVIDIA GeForce RTX 4090 Laptop GPU",
        "RTX 4090 Mobile",
        "laptop rtx4090",
        "AD103M / GN21-X11 [GeForce RTX 4090 Laptop GPU]",
    ],
    "RTX 5090 Laptop": ["GB203M / GN22 [GeForce RTX 5090 Max-Q / Mobile]"],
    "RTX 3050 Laptop 6GB": ["NVIDIA GeForce RTX 3050 6GB Laptop GPU"],
    "RTX 2080 SUPER Laptop": ["GeForce RTX 2080 Super with Max-Q Design", "2080SuperMaxQ"],
    "RTX A2000 Laptop 8GB": ["NVIDIA RTX A2000 8GB Laptop GPU"],
    "RTX 2000 Ada Laptop": ["NVIDIA RTX 2000 Ada Generation Laptop GPU", "RTX 2000 Mobile Ada"],
    "RTX 2000 Ada": ["NVIDIA RTX 2000 Ada Generation"],
    "cpu": ["CPU"],
}


def found(name):
    gpu, warning = find_gpu(name)
    return gpu.name, warning


@pytest.mark.parametrize("name", SPELLINGS)
def test_usual_spellings_find_the_card(name):
    for spelling in SPELLINGS[name]:
        assert found(spelling) == (name, None), spelling


def test_every_name_finds_its_own_card_in_any_case():
    assert len(all_gpus()) >= 45
    for gpu in all_gpus():
        assert find_gpu(gpu.name) == find_gpu(f" {gpu.name.swapcase()} ") == (gpu, None)


@pytest.mark.parametrize(
    ("name", "taken", "other"),
    [
        ("A100", "A100-40GB", "A100-80GB"),
        ("v100", "V100-16GB", "V100-32GB"),
        ("A100 PCIe", "A100-PCIe-40GB", "A100-PCIe-80GB"),
        ("RTX 4060 Ti", "RTX 4060 Ti 8GB", "16GB"),
        ("RTX 6000", "Quadro RTX 6000", "RTX 6000 Ada"),
        ("RTX 5000", "Quadro RTX 5000", "RTX PRO 5000"),
        ("NVIDIA GeForce RTX 3080 Laptop GPU", "RTX 3080 Laptop 8GB", "16GB"),
        ("MI250 128GB", "MI250", "two GPUs"),
    ],
)
def test_an_ambiguous_name_is_the_smaller_card_with_a_warning(name, taken, other):
    chosen, warning = found(name)
    assert chosen == taken
    assert other in warning


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("H1000", "H100"),
        ("A100-64GB", "A100-80GB"),
        ("RTX 4090 16GB", "RTX 4090 Laptop"),
        ("NVIDIA GeForce RTX 3050", "RTX 3050 Laptop"),
        ("NVIDIA RTX PRO 5000 Blackwell Generation Laptop GPU", "memory_gib"),
        ("Aqua Vanjaram [Instinct MI300A]", "MI300X"),
        ("NVIDIA A100-SXM4-80GB MIG 1g.10gb", "memory_gib"),
        ("MI300A", "MI300X"),
        ("H100 H200", "H100"),
        ("", "memory_gib"),
    ],
)
def test_a_near_miss_is_refused_with_a_hint(name, hint):
    with pytest.raises(InvalidJob, match=f"not in the catalogue.*{hint}"):
        find_gpu(name)


def test_a_laptops_card_and_the_desktops_never_stand_for_each_other():
    for gpu in all_gpus():
        desktop = gpu.name.replace(" Laptop", "")
        assert not any("Laptop" in card.name for card in cards_meant(desktop)), gpu.name
        assert all("Laptop" in card.name for card in cards_meant(f"{desktop} Laptop GPU")), gpu.name


def test_overrides_replace_the_catalogues_figures():
    hardware = Hardware(
        gpu="H100", gpus=16, nodes=2, memory_gib=95, network_gbps=800, interconnect="pcie"
    )
    gpu = gpu_of(hardware)
    assert (gpu.memory_gib, gpu.network_gbps, gpu.link_gbs, gpu.tflops) == (95, 100, 63, 989)


def test_a_gpu_that_the_catalogue_lacks_needs_three_figures():
    figures = {"gpu": "Acme Z1", "gpus": 1, "nodes": 1, "memory_gib": 64, "tflops": 100}
    with pytest.raises(InvalidJob, match="bandwidth_gbs"):
        gpu_of(Hardware(**figures))
    gpu = gpu_of(Hardware(**figures, bandwidth_gbs=900))
    assert (gpu.name, gpu.memory_gib, gpu.tflops, gpu.bandwidth_gbs) == ("Acme Z1", 64, 100, 900)
    assert gpu.fp32_tflops < gpu.tflops < gpu.fp8_tflops


def test_figures_agree_with_the_published_table(shared):
    columns = {"bf16": "tflops", "fp32": "fp32_tflops", "tf32": "tf32_tflops", "fp8": "fp8_tflops"}
    path = shared / "corpus" / "ml-engineering-accelerators" / "accelerators.csv"
    compared = 0
    for row in csv.DictReader(path.read_text().splitlines()):
        name = row["accelerator"].replace("A100", "A100 80GB")
        name = name.replace("(1)", "96GB").replace("(2)", "144GB")
        if not name.startswith(("NVIDIA", "AMD")) or row["quantity"] == "power":
            continue
        gpu, value = find_gpu(name)[0], float(row["value"])
        # An MI250 is two GPUs. The table has its vector rate in fp32: half the matrix rate.
        value /= 2 if "MI250" in name and row["dtype"] != "fp32" else 1
        if row["quantity"] == "peak_matmul" and row["dtype"] in columns:
            assert getattr(gpu, columns[row["dtype"]]) == pytest.approx(value, rel=0.01), row
        elif row["quantity"] == "memory_bandwidth":
            assert gpu.bandwidth_gbs == pytest.approx(value * 1000, rel=0.025), row
        elif row["quantity"] == "memory":
            assert 0.92 * value < gpu.memory_gib < value, row
        else:
            continue
        compared += 1
    assert compared > 70
