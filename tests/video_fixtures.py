"""Makes and inspects small videos with PyAV alone."""

from fractions import Fraction

import av
import numpy as np
import torch
import torch.nn.functional as F

FILM = Fraction(24000, 1001)
MILLISECOND = Fraction(1, 1000)


def blend(first, second, time):
    return torch.lerp(first, second, time)


def never(first, second, time):
    raise AssertionError("no frame should have been asked for")


def scene(seed, width=64, height=48):
    """A random image with detail at several scales, as bytes shaped (height, width, 3)."""
    generator = torch.Generator().manual_seed(seed)
    layers = [torch.randn(1, 3, height // cell + 2, width // cell + 2, generator=generator) for cell in (32, 12, 4)]
    total = sum(F.interpolate(layer, (height, width), mode="bicubic") / (i + 1) for i, layer in enumerate(layers))
    return (total[0].permute(1, 2, 0) * 40 + 128).clamp(0, 255).byte().contiguous().numpy()


def pan(count, step=1, width=64, height=48, seed=0):
    wide = scene(seed, width + count * step, height)
    return [wide[:, i * step : i * step + width].copy() for i in range(count)]


def flat(values, layout="yuv420p", width=64, height=48):
    frame = av.VideoFrame(width, height, layout)
    for plane, value in zip(frame.planes, values, strict=True):
        np.frombuffer(plane, np.uint16 if layout.endswith("le") else np.uint8)[:] = value
    return frame


def make_video(
    path,
    frames,
    *,
    rate=FILM,
    times=None,
    codec="libx264",
    options=None,
    muxer=None,
    rotation=0,
    extras=(),
    first=0,
    **settings,
):
    """`settings` go to the encoder. Each of `extras` adds something to the container and returns its packets."""
    frames = [av.VideoFrame.from_ndarray(f, "rgb24") if isinstance(f, np.ndarray) else f for f in frames]
    clock = MILLISECOND if times else 1 / Fraction(rate)
    with av.open(str(path), "w", container_options=muxer or {}) as container:
        options = {"crf": "10", "preset": "veryfast"} if options is None and codec == "libx264" else options
        stream = container.add_stream(codec, rate, options, time_base=clock)
        stream.width, stream.height = frames[0].width, frames[0].height
        for name, value in settings.items():
            setattr(stream.codec_context, name, value)
        if rotation:
            stream.set_display_rotation(rotation)
        tracks = [extra(container) for extra in extras]
        packets = []
        for index, frame in enumerate(frames):
            frame.pts, frame.time_base = times[index] if times else first + index, clock
            packets += stream.encode(frame)
        packets += stream.encode(None)
        container.start_encoding()
        packets += [packet for track in tracks for packet in track]
        container.mux(sorted(packets, key=lambda packet: (packet.dts or 0) * packet.time_base))
    return path


def remux(source, target, change):
    with av.open(str(source)) as old, av.open(str(target), "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        for index, packet in enumerate(packet for packet in old.demux(video=0) if packet.size):
            packet = change(index, packet)
            packet.stream = stream
            new.mux(packet)
    return target


def sound(codec="aac", seconds=1, beep=0.5, start=0, language="eng", rate=48000, layout="mono"):
    """Silence that turns into a tone at `beep` seconds."""

    def add(container):
        stream = container.add_stream(codec, rate, layout=layout)
        if codec == "wmav2":  # it has no default
            stream.bit_rate = 64_000
        stream.metadata["language"] = language
        time = start + np.arange(int(seconds * rate)) / rate
        tone = (np.sin(time * 4000) * (time >= beep) / 2).astype(np.float32)
        frame = av.AudioFrame.from_ndarray(np.tile(tone, (stream.layout.nb_channels, 1)), "fltp", layout)
        frame.sample_rate, frame.pts, frame.time_base = rate, int(start * rate), Fraction(1, rate)
        return stream.encode(frame) + stream.encode(None)

    return add


def subtitles(*cues):
    """SubRip cues as (start, length, text), in milliseconds."""

    def add(container):
        stream = container.add_mux_stream("subrip", time_base=MILLISECOND)
        stream.metadata["language"] = "fra"
        packets = []
        for start, length, text in cues:
            packet = av.Packet(text.encode())
            packet.stream, packet.time_base = stream, MILLISECOND
            packet.pts, packet.dts, packet.duration = start, start, length
            packets.append(packet)
        return packets

    return add


def chapters(*spans):
    def add(container):
        container.set_chapters(
            [
                {"id": i + 1, "start": start, "end": end, "time_base": MILLISECOND, "metadata": {"title": title}}
                for i, (start, end, title) in enumerate(spans)
            ]
        )
        return []

    return add


def decode(path):
    with av.open(str(path)) as container:
        return list(container.decode(video=0))


def times_of(path):
    with av.open(str(path)) as container:
        return [frame.pts * container.streams.video[0].time_base for frame in container.decode(video=0)]


def rgb_of(path):
    return [frame.to_ndarray(format="rgb24").astype(int) for frame in decode(path)]


def planes_of(frame):
    dtype = np.uint16 if frame.format.name.endswith("le") else np.uint8
    return [np.frombuffer(p, dtype).reshape(p.height, -1)[:, : p.width].astype(int) for p in frame.planes]


def beep_of(path, track=0):
    """When the tone starts and when the track ends, in seconds after the first frame."""
    with av.open(str(path)) as container:
        resampler = av.AudioResampler("fltp")
        frames = [part for frame in container.decode(audio=track) for part in resampler.resample(frame)]
    loud = next(frame for frame in frames if np.abs(frame.to_ndarray()).max() > 0.2)
    onset = loud.time + np.argmax(np.abs(loud.to_ndarray()).max(0) > 0.2) / loud.sample_rate
    origin = float(times_of(path)[0])
    return onset - origin, frames[-1].time + frames[-1].samples / frames[-1].sample_rate - origin


def cues_of(path):
    with av.open(str(path)) as container:
        return [
            (round(p.pts * p.time_base * 1000), round(p.duration * p.time_base * 1000), line.dialogue.decode())
            for p in container.demux(subtitles=0)
            if p.size
            for line in p.decode()
            if line.dialogue
        ]


def chapters_of(path):
    with av.open(str(path)) as container:
        return [(round(c["start"] * c["time_base"] * 1000), c["metadata"]["title"]) for c in container.chapters()]
