import type { JSX } from 'preact';
import { useContext, useEffect, useState } from 'preact/hooks';
import { formatBytes, formatPids } from '../format';
import type { Answer, Holder } from '../types';
import { sentence, ServicesContext } from './parts';

/** An expanded row: who it is, and why it holds what it does. */
export function Details({ holder, uuid }: { holder: Holder; uuid: string | null }): JSX.Element {
  const facts = [
    holder.path,
    holder.pids.length > 0 && formatPids(holder.pids),
    holder.user && `user ${holder.user}`,
    holder.host_bytes !== null && `${formatBytes(holder.host_bytes)} RAM`,
  ];
  const reasons = new Map<string, string[]>();
  for (const [action, reason] of Object.entries(holder.unavailable)) {
    reasons.set(reason, [...(reasons.get(reason) ?? []), action]);
  }
  return (
    <div class="gpumem-details">
      {uuid && holder.actions.includes('why') && <Why holder={holder} uuid={uuid} />}
      <p class="gpumem-quiet">{facts.filter(Boolean).join(' · ')}</p>
      {[...reasons].map(([reason, actions]) => (
        <p key={reason} class="gpumem-quiet">
          {sentence(`unavailable (${actions.join(', ')}): ${reason}`)}
        </p>
      ))}
    </div>
  );
}

function Why({ holder, uuid }: { holder: Holder; uuid: string }): JSX.Element {
  const { store } = useContext(ServicesContext);
  const [answer, setAnswer] = useState<Answer | null>(null);
  const use = holder.devices[uuid];
  const busy = holder.state === 'busy';
  const queued = answer?.status === 'queued';

  // The search takes the kernel's time, so it is repeated only when the figures have changed.
  useEffect(() => {
    if (busy) return;
    let wanted = true;
    void store.backend.act(holder.id, 'why').then(next => wanted && setAnswer(next));
    return () => (wanted = false);
  }, [store, holder.id, busy, use?.bytes, use?.allocated, queued && store.snapshot?.time]);

  if (answer?.status !== 'done') {
    const waiting = busy || queued ? 'The breakdown comes when the cell ends.' : 'Looking…';
    return <p>{answer?.status === 'refused' ? sentence(answer.message) : waiting}</p>;
  }
  return (
    <>
      <ul class="gpumem-parts" aria-label={`What holds the memory of ${holder.name}`}>
        {answer.devices
          ?.find(device => device.uuid === uuid)
          ?.parts.map(part => (
            <li key={`${part.kind} ${part.label}`}>
              <span class={part.kind === 'variable' ? 'gpumem-code' : ''}>{part.label}</span>
              <span class="gpumem-amount">{formatBytes(part.bytes)}</span>
              {part.detail && <span class="gpumem-quiet">{part.detail}</span>}
              <span class="gpumem-quiet">To release: {part.remedy}</span>
            </li>
          ))}
      </ul>
      {[...(answer.notes ?? []), ...(busy ? ['As of before the running cell.'] : [])].map(note => (
        <p key={note}>{note}</p>
      ))}
    </>
  );
}
