"""Measure the speed of LGBP-TOP on one core, including decoding, as a multiple of real time."""

import argparse
import sys
import time

import av
from threadpoolctl import threadpool_limits

from voxmood.errors import UnusableError
from voxmood.vectors.video.lgbp_top import lgbp_top


def measure_cpu_seconds(path: str, planes: int) -> float:
    start = time.process_time()
    lgbp_top(path, planes)
    return time.process_time() - start


def benchmark_video(path: str) -> str:
    one_plane, three_planes = (measure_cpu_seconds(path, planes) for planes in (1, 3))
    with open(path, "rb") as handle, av.open(handle, "r") as container:
        stream = container.streams.video[0]
        size = f"{stream.codec_context.width}x{stream.codec_context.height}"
        frame_count = sum(packet.size > 0 for packet in container.demux(stream))
        rate = float(stream.guessed_rate or 25)
    seconds = frame_count / rate
    return f"{size:>9} {rate:5.1f} {seconds:7.1f} {seconds / one_plane:7.1f}x {seconds / three_planes:7.1f}x"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", nargs="+", metavar="VIDEO", help="a video of a face")
    videos = parser.parse_args().videos
    has_failed = False
    print(f"{'size':>9} {'fps':>5} {'seconds':>7} {'1 plane':>8} {'3 planes':>8}  file")
    with threadpool_limits(1):
        for path in videos:
            try:
                print(f"{benchmark_video(path)}  {path}")
            except UnusableError as error:
                print(f"{path}: {error}", file=sys.stderr)
                has_failed = True
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
