import type { JSX } from 'preact';
import { useContext, useLayoutEffect, useRef, useState } from 'preact/hooks';
import { fewest, formatBytes, formatPids, formatState } from '../format';
import type { Action, Answer, Device, Holder, Use } from '../types';
import { LeakNotice } from './cells';
import { paintOf, UseBar } from './charts';
import { Details } from './details';
import type { Row } from './layout';
import { Button, Outcome, sentence, ServicesContext } from './parts';
import { Causes } from './why';

function summary(holder: Holder, use: Use | undefined): string {
  if (holder.parked_bytes) return `parked, ${formatBytes(holder.parked_bytes)} in RAM`;
  if (use && use.allocated !== null) {
    const cached = use.cached === null ? '' : ` · ${formatBytes(use.cached)} cached`;
    return `${formatBytes(use.allocated)} in use${cached}`;
  }
  const user = holder.foreign && holder.user ? `${holder.user} · ` : '';
  if (holder.pids.length > 2) return `${user}${holder.pids.length} processes`;
  return holder.pids.length > 0 ? user + formatPids(holder.pids) : '';
}

function amount(holder: Holder, use: Use | undefined, device: Device | null): string {
  if (use?.source === 'unattributed') return `≤ ${formatBytes(device?.unattributed ?? null)}`;
  if (device) return formatBytes(use?.bytes ?? null);
  return holder.pids.length > 0 ? `${formatBytes(holder.host_bytes)} RAM` : 'unknown';
}

export function HolderRow({ row, device }: { row: Row; device: Device | null }): JSX.Element {
  const { store, actions, host } = useContext(ServicesContext);
  const { holder, gone } = row;
  const { name, path } = holder;
  const [expanded, setExpanded] = useState(false);
  const [editing, setEditing] = useState(false);
  const element = useRef<HTMLLIElement>(null);
  const use = holder.devices[device?.uuid ?? ''];
  const suspected = use?.source === 'unattributed';
  const paint = suspected ? 'gpumem-paint-nobody' : paintOf(store.colours.get(holder.id));
  const answer = store.answers.get(holder.id);
  const hasGpus = store.snapshot?.devices.length !== 0;
  const current = host.isCurrent(holder);
  const calledOut = holder.stray || holder.state === 'unused' || holder.state === 'detached';
  const state = gone ? 'gone' : holder.stray ? 'stray' : formatState(holder);
  const remarks = [
    holder.stray,
    holder.note,
    use?.counted_at &&
      `In use and cached are as of ${new Date(use.counted_at * 1000).toLocaleTimeString()}.`,
    use?.source === 'framework' && 'The framework’s own figure, without the context.',
  ].filter(Boolean);

  const button = (action: Action, text: string, onClick: () => unknown): JSX.Element | null => {
    const offered = holder.actions.includes(action);
    // Of what a holder cannot do, only a managed kernel's is worth a button that says why.
    if (!offered && !(holder.unavailable[action] && holder.kernel_id)) return null;
    const reason = gone ? 'it is gone' : store.failure ? 'no answer from the server' : undefined;
    return (
      <Button
        label={`${text}: ${name}`}
        danger={action === 'stop'}
        expanded={action === 'limit' ? editing : undefined}
        unavailable={offered ? reason : holder.unavailable[action]}
        onClick={onClick}
      >
        {text}
      </Button>
    );
  };
  const closeEditor = (): void => {
    setEditing(false);
    element.current?.querySelector<HTMLElement>('.gpumem-buttons [aria-expanded]')?.focus();
  };

  return (
    <li
      ref={element}
      class={`gpumem-row${gone ? ' gpumem-gone' : ''}`}
      aria-current={current || undefined}
      aria-label={name}
    >
      <div class={`gpumem-line${device ? '' : ' gpumem-off-gpu'}`}>
        <div class="gpumem-title">
          <button
            type="button"
            class="gpumem-caret"
            aria-label={`Details: ${name}`}
            aria-expanded={expanded}
            onClick={() => setExpanded(!expanded)}
          />
          {path && host.open ? (
            <button
              type="button"
              class="gpumem-name"
              title={`Open ${path}`}
              onClick={() => host.open?.(path)}
            >
              {name}
            </button>
          ) : (
            <span class="gpumem-name" title={name}>
              {name}
            </span>
          )}
        </div>
        <span class="gpumem-amount">{amount(holder, use, device)}</span>
        {device?.total && (
          <UseBar
            bytes={(suspected ? device.unattributed : use?.bytes) ?? 0}
            use={use}
            total={device.total}
            paint={paint}
          />
        )}
        <span class={`gpumem-state gpumem-quiet${holder.state === 'busy' ? ' gpumem-busy' : ''}`}>
          <span class={calledOut ? 'gpumem-tag' : undefined}>{state}</span>
        </span>
        <div class="gpumem-tail">
          <span class="gpumem-summary gpumem-quiet">{summary(holder, use)}</span>
          <div class="gpumem-buttons">
            {hasGpus &&
              (device || holder.bytes === null) &&
              button('free', 'Free', () => actions.free(holder))}
            {holder.parked_bytes > 0
              ? button('unpark', 'Unpark', () => actions.park(holder, 'unpark'))
              : !!use?.allocated && button('park', 'Park', () => actions.park(holder, 'park'))}
            {hasGpus &&
              button('limit', holder.limit ? `Limit ${holder.limit}` : 'Limit', () =>
                setEditing(!editing),
              )}
            {button('restart', 'Restart', () => actions.end(holder, 'restart'))}
            {button('stop', 'Stop', () => actions.end(holder, 'stop'))}
          </div>
        </div>
      </div>
      <div class="gpumem-below">
        {remarks.length > 0 && <p class="gpumem-quiet">{remarks.join(' ')}</p>}
        {holder.limit_problem && (
          <p class="gpumem-notice gpumem-warning">
            The limit is not in force. {sentence(holder.limit_problem)}
          </p>
        )}
        {holder.failure && <Causes holder={holder} causes={holder.failure.causes} />}
        {holder.leak && <LeakNotice holder={holder} leak={holder.leak} />}
        {editing && <LimitEditor holder={holder} onClose={closeEditor} />}
        <div role="status">{answer && <RowOutcome holder={holder} answer={answer} />}</div>
        {expanded && <Details holder={holder} uuid={device?.uuid ?? null} />}
      </div>
    </li>
  );
}

function RowOutcome({ holder, answer }: { holder: Holder; answer: Answer }): JSX.Element {
  const { actions } = useContext(ServicesContext);
  const kept = answer.kept ?? [];
  return (
    <Outcome answer={answer} onDismiss={() => actions.dismiss(holder)}>
      {kept.length > 0 && (
        <>
          <p>
            Kept:{' '}
            {fewest(kept, 5)
              .map(each => `${each.label} (${formatBytes(each.bytes)})`)
              .join(', ')}
            .
          </p>
          <Button onClick={() => actions.freeAll(holder)}>Drop these too…</Button>
        </>
      )}
      {answer.needs_restart && holder.actions.includes('restart') && (
        <Button onClick={() => actions.end(holder, 'restart')}>Restart the kernel…</Button>
      )}
    </Outcome>
  );
}

function LimitEditor({ holder, onClose }: { holder: Holder; onClose: () => void }): JSX.Element {
  const { actions } = useContext(ServicesContext);
  const [text, setText] = useState(holder.limit ?? '');
  const input = useRef<HTMLInputElement>(null);
  useLayoutEffect(() => {
    input.current?.focus();
    input.current?.select();
  }, []);

  const submit = async (): Promise<void> => {
    if ((await actions.limit(holder, text)).status !== 'refused') onClose();
  };
  // Not a form: inside a cell, JupyterLab keeps Enter from submitting one.
  const onKeyDown = (event: KeyboardEvent): void => {
    if (event.key !== 'Enter' && event.key !== 'Escape') return;
    event.preventDefault();
    event.stopPropagation();
    if (event.key === 'Enter') void submit();
    else onClose();
  };
  return (
    <div class="gpumem-editor">
      <input
        ref={input}
        aria-label={`Limit for ${holder.name}`}
        placeholder="70%, 8GB or off"
        value={text}
        onInput={event => setText(event.currentTarget.value)}
        onKeyDown={onKeyDown}
      />
      <Button onClick={submit}>Set</Button>
    </div>
  );
}
