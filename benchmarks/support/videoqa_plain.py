"""The backbones written the plain way, on the product's weights: a baseline and a second opinion.

Each follows its published description step by step, in torch's stock layers: one candidate at a
time, batched over questions, with the video encoded once where the published code does so.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from reelcache.train.interface import Batch
from reelcache.train.videoqa.answerer import dependency_links
from reelcache.train.videoqa.backbones.hga import signed_root


class Text(NamedTuple):
    vectors: Tensor  # (B, L, W)
    lengths: Tensor  # (B,)
    links: Tensor | None


def norm(x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:])


def cat(*parts: Tensor) -> Tensor:
    return torch.cat(parts, -1)


def mask_of(text: Text, states: Tensor) -> Tensor:
    return torch.arange(states.shape[1], device=states.device) < text.lengths[:, None]


def softmax_over(logits: Tensor, mask: Tensor) -> Tensor:
    return logits.masked_fill(~mask, float("-inf")).softmax(-1)


class Plain:
    """`Plain(network).scores(batch)` equals `network(batch)` wherever nothing is random."""

    def __init__(self, network: Any) -> None:
        self.network, self.model = network, network.backbone
        self.nextqa = network.settings.variant == "nextqa"
        self._both_ways: Any = None

    def scores(self, batch: Batch) -> Tensor:
        method: Callable[..., list[Tensor]] = getattr(self, type(self.model).__name__.lower())
        candidates = [self.candidate(batch, k) for k in range(batch["valid"].shape[1])]
        return torch.cat(method(batch, candidates), 1)

    def drop(self, x: Tensor, rate: float) -> Tensor:
        return F.dropout(x, rate * self.network.settings.dropout_scale, self.network.training)

    def candidate(self, batch: Batch, k: int) -> Text:
        links = dependency_links(batch["heads"][:, k, None])[:, 0] if "heads" in batch else None
        vectors = self.network.embedding.project(batch["text"][:, k])
        return Text(vectors, batch["text.lengths"][:, k], links)

    def question(self, batch: Batch) -> Text:
        vectors = self.network.embedding.project(batch["text"].mean(1))
        links = dependency_links(batch["heads"]).mean(1) if "heads" in batch else None
        return Text(vectors, batch["spans"][:, 0, 0, 1], links)

    def read(self, rnn: Any, vectors: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        packed = pack_padded_sequence(vectors, lengths.cpu(), True, enforce_sorted=False)
        outputs, state = rnn(packed)
        final = state[0] if isinstance(state, tuple) else state
        return pad_packed_sequence(outputs, True)[0], cat(*final)

    def both_ways(self) -> Any:
        """One stock bidirectional layer that holds the product's two one-way layers' weights."""
        if self._both_ways is None:
            forward, backward = (layer.rnn for layer in self.model.text.layers)
            rnn = type(forward)(forward.input_size, forward.hidden_size, bidirectional=True)
            for name, weight in forward.named_parameters():
                setattr(rnn, name, weight)
                setattr(rnn, f"{name}_reverse", getattr(backward, name))
            self._both_ways = rnn
        return self._both_ways

    def watch(self, layer: Any, steps: Tensor) -> Tensor:
        states: Tensor = layer.rnn(steps.transpose(0, 1))[0].transpose(0, 1)
        return states

    def adjacency(self, nodes: Tensor) -> Tensor:
        hidden = F.relu(self.model.adjacency.second(F.relu(self.model.adjacency.first(nodes))))
        return hidden @ hidden.mT

    def graph(self, layers: Any, nodes: Tensor, adjacency: Tensor) -> Tensor:
        for layer in layers.layers:
            nodes = self.drop(F.relu(norm(adjacency @ layer(nodes))), 0.3)
        return nodes

    def block(self, block: Any, x: Tensor, y: Tensor, rate: float) -> Tensor:
        width, sides = self.network.settings.block_width, []
        for side, inputs in ((block.left, x), (block.right, y)):
            chunks = self.drop(side.project(inputs), rate).split(width, 1)
            maps = zip(side.bias, chunks, side.weight, strict=True)
            sides.append([torch.addmm(*arguments) for arguments in maps])
        fused = []
        for left, right in zip(*sides, strict=True):
            z = (left * right).view(len(x), -1, width).sum(1)
            fused.append(F.normalize(signed_root(z)))
        return F.linear(cat(*fused), block.out.weight, block.out.bias)

    def head(self, rows: list[Tensor]) -> list[Tensor]:
        head = self.model.head
        hidden = [F.elu(head.hidden(self.drop(row, 0.15))) for row in rows]
        batches = [torch.cat(hidden)] if self.nextqa else hidden
        normed = torch.cat([nn.BatchNorm1d.forward(head.norm, batch) for batch in batches])
        return list(head.out(self.drop(normed, 0.15)).chunk(len(rows)))

    def blind(self, batch: Batch, candidates: list[Text]) -> list[Tensor]:
        rnn = self.model.text.layers[0].rnn
        finals = [self.read(rnn, self.drop(t.vectors, 0.2), t.lengths)[1] for t in candidates]
        return [self.model.out(final) for final in finals]

    def hga(self, batch: Batch, candidates: list[Text]) -> list[Tensor]:
        m = self.model
        clips = cat(batch["appearance"].mean(2), batch["motion"])
        video = self.watch(m.video, self.drop(F.relu(m.project(clips)), 0.3))
        scores = []
        for text in candidates:
            x, final = self.read(m.text.layers[0].rnn, self.drop(text.vectors, 0.3), text.lengths)
            mask = mask_of(text, x)
            x, v = (norm(x), norm(video)) if self.nextqa else (x, video)
            w = [self.drop(matrix.weight, 0.3) for matrix in m.attention]
            match = (x @ w[0]) @ (v @ w[1]).mT / x.shape[-1] ** 0.5
            new_x = norm(x + match.softmax(-1) @ (v @ w[2]) @ w[3]) * mask[..., None]
            new_v = norm(v + softmax_over(match.mT, mask[:, None]) @ (x @ w[4]) @ w[5])
            nodes = torch.cat([new_x, new_v], 1)
            node_sum = self.graph(m.graph, nodes, self.adjacency(nodes)).sum(1)
            scores.append(
                self.block(m.outer, self.block(m.inner, final, video[:, -1], 0.3), node_sum, 0)
            )
        return scores

    def b2a(self, batch: Batch, candidates: list[Text]) -> list[Tensor]:
        m = self.model
        frames = m.project(batch["appearance"].flatten(1, 2))
        clips = (m.project_motion or m.project)(batch["motion"])
        a, mo = (norm(self.watch(m.video, self.drop(F.relu(s), 0.3))) for s in (frames, clips))

        def attend(index: int, p: Tensor, y: Tensor, mask: Tensor | None = None) -> Tensor:
            match = p @ y.mT / p.shape[-1] ** 0.5
            shares = match.softmax(-1) if mask is None else softmax_over(match, mask[:, None])
            return norm(p + shares @ (y @ self.drop(m.attention[index].weight, 0.3)))

        def fuse(text: Text) -> tuple[Tensor, Tensor]:
            x, final = self.read(self.both_ways(), self.drop(text.vectors, 0.3), text.lengths)
            x, mask = norm(x), mask_of(text, x)
            links = self.adjacency(x)
            if text.links is not None:
                links = links * text.links[:, : x.shape[1], : x.shape[1]]
            a_hat = self.graph(m.video_graph, attend(0, a, x, mask), self.adjacency(a))
            m_hat = self.graph(m.video_graph, attend(1, mo, x, mask), self.adjacency(mo))
            x_a = x + self.graph(m.text_graph, attend(2, x, a_hat), links)
            x_m = x + self.graph(m.text_graph, attend(3, x, m_hat), links)
            means = attend(4, a_hat, x_m, mask).mean(1), attend(4, m_hat, x_a, mask).mean(1)
            return cat(*means), final

        asked = fuse(self.question(batch))
        rows = [zip(m.parts, (*asked, *fuse(text)), strict=True) for text in candidates]
        return self.head([cat(*(layer(part) for layer, part in row)) for row in rows])

    def relate(self, unit: Any, drawn: Any, items: list[Tensor], condition: Tensor) -> list[Tensor]:
        """`drawn` holds, for each subset size, the subsets as lists of item numbers."""
        outputs = []
        weights = zip(*(gate.unbind() for gate in unit.weight), strict=True)
        biases = zip(*(gate.unbind() for gate in unit.bias), strict=True)
        for subsets, weight, bias in zip(drawn, weights, biases, strict=True):
            means = torch.stack([torch.stack([items[i] for i in s]).mean(0) for s in subsets])
            joined = cat(means, condition.expand_as(means))
            terms = F.elu(joined @ weight[0] + bias[0][0])
            if len(weight) == 2:
                terms = terms * (joined @ weight[1] + bias[1][0]).sigmoid()
            outputs.append(terms.mean(0) if len(subsets) > 1 else terms[0])
        return outputs

    def subsets(self, unit: Any) -> list[list[list[list[int]]]]:
        """By group, then by size. Drawn as the product draws them, so that the two can agree."""
        members, shares = unit.draw() if unit.training else (unit.fixed_members, unit.fixed_shares)
        kept = (members * shares[..., None]).transpose(0, 1).tolist()
        return [
            [[[i for i, w in enumerate(row) if w] for row in size if any(row)] for size in group]
            for group in kept
        ]

    def hcrn(self, batch: Batch, candidates: list[Text]) -> list[Tensor]:
        m = self.model
        units = m.clip_motion, m.clip_text, m.video_motion, m.video_text
        drawn = [self.subsets(unit) for unit in units]

        def final_of(text: Text) -> Tensor:
            if self.nextqa:
                vectors = self.drop(text.vectors, 0.15).tanh()
                return self.drop(self.read(self.both_ways(), vectors, text.lengths)[1], 0.18)
            vectors = self.drop(text.vectors, 0.3)
            return self.drop(self.read(m.text.layers[0].rnn, vectors, text.lengths)[1], 0.2)

        def hierarchy(final: Tensor) -> Tensor:
            text, clips = m.project_text(final), []
            copies = len(final) // len(batch["motion"])
            appearance_of, motion_of = (
                torch.cat([batch[n]] * copies) for n in ("appearance", "motion")
            )
            for c in range(batch["motion"].shape[1]):
                frames = list(m.project_frames(appearance_of[:, c]).unbind(1))
                motion = m.project_motion(motion_of[:, c])
                related = self.relate(units[0], drawn[0][c], frames, motion)
                clips.append(torch.stack(self.relate(units[1], drawn[1][c], related, text), 1))
            whole = m.project_sequence(self.watch(m.sequence, motion_of)[:, -1:])
            related = self.relate(units[2], drawn[2][0], clips, whole)
            return torch.cat(self.relate(units[3], drawn[3][0], related, text[:, None]), 1)

        def pool(vectors: Tensor, final: Tensor) -> Tensor:
            vectors = self.drop(vectors, 0.15)
            keys = m.pool.vector(vectors)
            hidden = m.pool.hidden(cat(keys, m.pool.query(final)[:, None] * keys))
            pooled: Tensor = (m.pool.out(F.elu(hidden)).softmax(1) * vectors).sum(1)
            return pooled

        finals = [final_of(text) for text in candidates]
        if self.nextqa:
            qa = torch.cat(finals)  # all candidates in one pass, as its authors have it
            return self.head(list(cat(pool(hierarchy(qa), qa), m.parts[0](qa)).chunk(len(finals))))
        q = final_of(self.question(batch))
        vectors = hierarchy(q)
        asked = m.parts[0](pool(vectors, q))
        return self.head([cat(q, asked, qa, m.parts[1](pool(vectors, qa))) for qa in finals])

    def video_memory(self, appearance: Tensor, motion: Tensor) -> Tensor:
        m = self.model.video_memory
        rows, clips, width = motion.shape
        memory, h = motion.new_zeros(rows, clips, width), motion.new_zeros(rows, width)
        hs, emitted = [h, h], []
        for xs in zip(appearance.unbind(1), motion.unbind(1), strict=True):
            control = m.control(cat(*hs, h))
            r = (control[:, :clips].softmax(1)[..., None] * memory).sum(1)
            epsilon = control[:, clips:].softmax(1)[..., None, None]
            memory = epsilon[:, 0] * memory
            for s in range(2):
                written = m.write[s](cat(hs[s], xs[s]))
                where, content = written[:, :clips].softmax(1), F.relu(written[:, clips:])
                memory = memory + epsilon[:, 1 + s] * where[..., None] * content[:, None]
            h = F.relu(m.advance(cat(r, h)))
            hs = [F.relu(m.advance_stream[s](cat(xs[s], r, hs[s]))) for s in range(2)]
            emitted.append(h)
        return torch.stack(emitted, 1)

    def text_memory(self, tokens: Tensor) -> Tensor:
        m, slots = self.model.text_memory, self.network.settings.text_slots
        rows, _, width = tokens.shape
        memory, h = tokens.new_zeros(rows, slots, width), tokens.new_zeros(rows, width)
        emitted = []
        for x in tokens.unbind(1):
            controls = m.control(cat(x, h)).split([1, slots, 1, slots, width], 1)
            read_gate, read, write_gate, write, content = controls
            r = read_gate.sigmoid() * (read.softmax(1)[:, None] @ memory)[:, 0]
            w = write.softmax(1)[..., None]
            memory = (
                write_gate.sigmoid()[..., None] * w * F.relu(content)[:, None] + (1 - w) * memory
            )
            h = F.relu(m.advance(cat(x, r, h)))
            emitted.append(h)
        return torch.stack(emitted, 1)

    def hme(self, batch: Batch, candidates: list[Text]) -> list[Tensor]:
        m = self.model
        inputs = batch["appearance"].mean(2), batch["motion"]
        lower = [self.watch(layer, x) for layer, x in zip(m.lower, inputs, strict=True)]
        upper = [self.watch(layer, x) for layer, x in zip(m.upper, lower, strict=True)]
        video = self.video_memory(*upper)

        def attend(
            layers: Any, query: Tensor, values: Tensor, mask: Tensor | None = None
        ) -> Tensor:
            found = layers.out((layers.query(query)[:, None] + layers.key(values)).tanh())[..., 0]
            shares = found.softmax(1) if mask is None else softmax_over(found, mask)
            return (shares[:, None] @ values)[:, 0]

        scores = []
        between, after = (0.5, 0.0) if self.nextqa else (0.0, 0.5)
        for text in candidates:
            x, first = self.read(m.text.layers[0].rnn, self.drop(text.vectors, 0.2), text.lengths)
            x, second = self.read(m.text.layers[1].rnn, self.drop(x, between), text.lengths)
            final, memory = (
                self.drop(cat(first, second), after),
                self.text_memory(self.drop(x, after)),
            )
            a_app = attend(m.over_appearance, final, cat(lower[0], upper[0]))
            a_mot = attend(m.over_motion, final, cat(lower[1], upper[1]))
            z = m.start(cat(upper[0][:, -1], upper[1][:, -1])).tanh()
            s1: Any = None
            s2: Any = None
            for _ in range(3):
                s1 = m.first_cell(self.drop(z, 0.2), s1)
                s2 = m.second_cell(s1[0], s2)
                m_v = attend(m.over_video, s2[0], video)
                m_t = attend(m.over_text, s2[0], memory, mask_of(text, memory))
                keys = m.weigh_video(m_v), m.weigh_text(m_t)
                beta = cat(*(m.weigh((m.weigh_state(s2[0]) + k).tanh()) for k in keys)).softmax(1)
                mixed = beta[:, :1] * m.from_video(m_v) + beta[:, 1:] * m.from_text(m_t)
                z = m.advance(cat(s2[0], (m.from_state(s2[0]) + mixed).tanh())).tanh()
            parts = map(m.summarise_stream, (a_app, a_mot))
            scores.append(m.out(cat(*parts, m.summarise_states(cat(s1[0], s2[0]))).tanh()))
        return scores
