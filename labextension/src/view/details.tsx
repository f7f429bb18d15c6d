import type { JSX } from 'preact';
import { formatBytes, formatPids } from '../format';
import type { Holder } from '../types';
import { CellChart } from './cells';
import { sentence } from './parts';
import { Why } from './why';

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
      {uuid && holder.actions.includes('history') && <CellChart holder={holder} uuid={uuid} />}
      <p class="gpumem-quiet">{facts.filter(Boolean).join(' · ')}</p>
      {[...reasons].map(([reason, actions]) => (
        <p key={reason} class="gpumem-quiet">
          {sentence(`unavailable (${actions.join(', ')}): ${reason}`)}
        </p>
      ))}
    </div>
  );
}
