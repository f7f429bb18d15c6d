import type { JSX } from 'preact';
import { useContext, useEffect, useState } from 'preact/hooks';
import { formatBytes, remedyLabel } from '../format';
import type { Answer, Cause, Holder, Part, Remedy } from '../types';
import { StackedBar } from './charts';
import { Button, Prose, sentence, ServicesContext } from './parts';

const MIB = 1024 * 1024;
/** The name and the paint of each role, and of each kind of part that has none. */
const GROUPS: Record<NonNullable<Part['role']> | Part['kind'], [string, string]> = {
  weights: ['weights', '0'],
  gradients: ['gradients', '5'],
  optimizer: ['optimizer state', '2'],
  activations: ['activations', '3'],
  hooks: ['hooks', '4'],
  variable: ['other variables', '1'],
  library: ['libraries', '7'],
  traceback: ['tracebacks', 'error'],
  output: ['outputs', 'output'],
  unreachable: ['unreachable', 'nobody'],
  children: ['children', '6'],
  cache: ['cache', 'cache'],
  context: ['context', 'context'],
  parked: ['other tensors', '1'],
};

interface RemedyProps {
  holder: Holder;
  remedy: Remedy;
  name: string;
  bytes: number;
}

export function RemedyButton({ holder, remedy, name, bytes }: RemedyProps): JSX.Element | null {
  const { actions } = useContext(ServicesContext);
  if (!actions.target(holder, remedy)) return null;
  const text = remedyLabel(remedy);
  return (
    <Button
      label={`${text.replace('…', '')}: ${name}`}
      onClick={() => actions.apply(holder, remedy, { name, facts: formatBytes(bytes) })}
    >
      {text}
    </Button>
  );
}

/** Why a kernel's last cell ran out of memory. */
export function Causes({ holder, causes }: { holder: Holder; causes: Cause[] }): JSX.Element {
  return (
    <div class="gpumem-notice gpumem-bad gpumem-causes" role="group" aria-label="Out of memory">
      <strong>Out of memory</strong>
      {causes.length === 0 && <p>The cause is not clear. The details show what it holds.</p>}
      {causes.slice(0, 3).map(cause => (
        <div key={cause.message}>
          <p>
            <Prose text={sentence(cause.message)} />
          </p>
          <RemedyButton
            holder={holder}
            remedy={cause}
            name={cause.code.replace('-', ' ')}
            bytes={cause.bytes}
          />
        </div>
      ))}
    </div>
  );
}

export function Why({ holder, uuid }: { holder: Holder; uuid: string }): JSX.Element {
  const { store } = useContext(ServicesContext);
  const [answer, setAnswer] = useState<Answer | null>(null);
  const busy = holder.state === 'busy';
  const queued = answer?.status === 'queued';
  const figures = `${holder.changes} ${holder.devices[uuid]?.bytes} ${holder.devices[uuid]?.allocated}`;

  // The search takes the kernel's time, so it is repeated only after a cell or a change in size.
  useEffect(() => {
    if (busy) return;
    let wanted = true;
    void store.backend.act(holder.id, 'why').then(next => wanted && setAnswer(next));
    return () => (wanted = false);
  }, [store, holder.id, busy, figures, queued && store.snapshot?.time]);

  if (answer?.status !== 'done') {
    const waiting = busy || queued ? 'The breakdown comes when the cell ends.' : 'Looking…';
    return <p>{answer?.status === 'refused' ? sentence(answer.message) : waiting}</p>;
  }
  const device = answer.devices?.find(each => each.uuid === uuid);
  const renumbered = typeof device?.ordinal === 'number' && device.ordinal !== device.index;
  const notes = [
    ...(renumbered ? [`In this kernel, GPU ${device.index} is cuda:${device.ordinal}.`] : []),
    ...(answer.notes ?? []),
    ...(busy ? ['As of before the running cell.'] : []),
  ];
  const parts = device?.parts ?? [];
  const parked = parts.filter(part => part.kind === 'parked');
  return (
    <>
      <Parts holder={holder} parts={parts.filter(part => !parked.includes(part))} busy={busy} />
      {parked.length > 0 && (
        <>
          <p>
            <strong>In RAM</strong>
          </p>
          <Parts
            holder={holder}
            parts={parked.map(part => ({ ...part, remedy: '' }))}
            busy={busy}
          />
        </>
      )}
      {notes.map(note => (
        <p key={note}>
          <Prose text={note} />
        </p>
      ))}
    </>
  );
}

function Parts(props: { holder: Holder; parts: Part[]; busy: boolean }): JSX.Element {
  const { holder, parts, busy } = props;
  const sum = (some: Part[]): number => some.reduce((total, part) => total + part.bytes, 0);
  const small = parts.filter(part => part.bytes < Math.min(sum(parts) / 50, 64 * MIB));
  const groupOf = (part: Part) => GROUPS[part.role ?? part.kind] ?? GROUPS.unreachable;
  const segments = [...new Set(parts.map(groupOf))].map(group => ({
    key: group[0],
    label: group[0],
    bytes: sum(parts.filter(part => groupOf(part) === group)),
    paint: `gpumem-paint-${group[1]}`,
  }));
  return (
    <>
      <StackedBar segments={segments} free={0} />
      <ul class="gpumem-parts" aria-label={`What holds the memory of ${holder.name}`}>
        {parts
          .filter(part => !small.includes(part))
          .map(part => {
            const [group, paint] = groupOf(part);
            const role = part.role && !part.label.includes(part.role) && group;
            return (
              <li key={`${part.kind} ${part.label} ${part.origin}`}>
                <span class={part.kind === 'variable' ? 'gpumem-code' : ''}>
                  <span class={`gpumem-swatch gpumem-paint-${paint}`} />
                  {part.label}
                </span>
                <span class="gpumem-amount">{formatBytes(part.bytes)}</span>
                <span class="gpumem-quiet">
                  {[
                    role,
                    part.origin && `from ${part.origin}`,
                    part.detail,
                    !part.button && part.remedy.replace(/^# /, ''),
                  ]
                    .filter(Boolean)
                    .join('; ')}
                </span>
                {!busy && (
                  <RemedyButton
                    holder={holder}
                    remedy={part}
                    name={part.label}
                    bytes={part.bytes}
                  />
                )}
              </li>
            );
          })}
        {small.length > 0 && (
          <li title={small.map(part => part.label).join(', ')}>
            <span>Smaller parts</span>
            <span class="gpumem-amount">{formatBytes(sum(small))}</span>
          </li>
        )}
      </ul>
    </>
  );
}
