/** The one view, for the sidebar and the widget. It knows nothing of JupyterLab but its theme. */

import { type JSX, render } from 'preact';
import { useContext, useLayoutEffect, useRef, useState } from 'preact/hooks';
import type { Failure } from '../backend';
import { count, formatDuration } from '../format';
import { changesSection, holdStill, type Layout, layOut } from './layout';
import { Button, OpenedContext, Outcome, type Services, ServicesContext } from './parts';
import { SectionView } from './section';

const FAILURES: Record<Failure, [string, string]> = {
  forbidden: ['Not permitted', 'This account may not read the server’s kernels.'],
  missing: [
    'The server extension is off',
    'Restart Jupyter after installing. “jupyter gpumem doctor” checks the rest.',
  ],
  unreachable: ['The server is not answering', 'Trying again…'],
  silent: ['The kernel is not answering', 'It may be busy, or have been shut down.'],
  ended: ['This widget’s kernel has ended', 'Run the cell again for new ones.'],
};

/** Show the view in an element, and return what removes it. */
export function mount(element: HTMLElement, services: Services): () => void {
  render(
    <ServicesContext.Provider value={services}>
      <OpenedContext.Provider value={new Set<string>()}>
        <View />
      </OpenedContext.Provider>
    </ServicesContext.Provider>,
    element,
  );
  return () => render(null, element);
}

function holderOf(control: HTMLElement): string | undefined {
  return control.closest<HTMLElement>('[data-holder]')?.dataset.holder;
}

/** A control, or the same one in its holder's new row, if the row has moved to another section. */
function successor(control: HTMLElement, view: HTMLElement | null): HTMLElement | undefined {
  if (control.isConnected) return control;
  const identify = (element: HTMLElement): string =>
    JSON.stringify([holderOf(element), element.getAttribute('aria-label') ?? element.textContent]);
  const controls = view?.querySelectorAll<HTMLElement>('[data-holder] button') ?? [];
  return [...controls].find(other => identify(other) === identify(control));
}

function View(): JSX.Element {
  const { store, actions } = useContext(ServicesContext);
  const { snapshot, failure, announcement } = store;
  const [, setTurn] = useState(0);
  const [pointedAt, setPointedAt] = useState(false);
  const root = useRef<HTMLDivElement>(null);
  const shown = useRef<Layout | null>(null);
  useLayoutEffect(() => store.subscribe(() => setTurn(turn => turn + 1)), [store]);

  // Moving or removing a row takes the focus from it.
  const focused = root.current?.querySelector<HTMLElement>(':focus');
  useLayoutEffect(() => {
    if (focused && document.activeElement === document.body)
      (successor(focused, root.current) ?? root.current)?.focus({ preventScroll: true });
  });
  // A message at the foot takes room from the rows.
  useLayoutEffect(() => {
    if (focused?.matches(':focus-visible')) focused.scrollIntoView({ block: 'nearest' });
  }, [announcement, failure, snapshot?.stale]);

  // A row that moves to another section is built anew. It would lose an open menu, a typed limit,
  // and the button to which a dialog gives the focus back.
  let layout = snapshot && layOut(snapshot);
  if (snapshot && layout && shown.current) {
    const inUse = pointedAt || actions.asking || focused?.closest('[role=menu]');
    const edited = focused?.closest('.gpumem-editor') && holderOf(focused);
    if (inUse || (edited && changesSection(edited, shown.current, layout)))
      layout = holdStill(shown.current, snapshot);
  }
  shown.current = layout;
  const outdated = failure !== null || snapshot?.stale === true;
  const [headline, advice] = failure ? FAILURES[failure] : [];

  return (
    <div
      ref={root}
      class="gpumem-view"
      tabIndex={-1}
      onPointerOver={({ target, pointerType }) =>
        setPointedAt(pointerType !== 'touch' && !!(target as Element).closest('.gpumem-section ul'))
      }
      onPointerLeave={() => setPointedAt(false)}
    >
      <div class="gpumem-body">
        {!layout && (
          <div class="gpumem-empty" role="status">
            <strong>{headline ?? 'Looking for GPUs…'}</strong>
            <p class="gpumem-quiet">{advice}</p>
          </div>
        )}
        {layout && <Callouts layout={layout} />}
        <div class={outdated ? 'gpumem-outdated' : undefined}>
          {layout?.sections.map(section => (
            <SectionView key={section.key} section={section} />
          ))}
        </div>
        {layout?.sections.length === 0 && (
          <p class="gpumem-empty gpumem-quiet">No kernel is running.</p>
        )}
      </div>
      {/* At the foot, where appearing moves no row. */}
      <div class="gpumem-foot" role="status">
        {snapshot && failure && (
          <p class="gpumem-notice gpumem-bad">
            <strong>{headline}.</strong> These are the last figures. {advice}
          </p>
        )}
        {!failure && snapshot?.stale && snapshot.devices.length > 0 && (
          <p class="gpumem-notice gpumem-warning">
            <strong>Stale.</strong>{' '}
            <span aria-live="off">These figures are {formatDuration(snapshot.age)} old.</span>
          </p>
        )}
        {announcement && <Outcome answer={announcement} onDismiss={() => store.announce(null)} />}
      </div>
      {snapshot && !store.polls && (
        <p class="gpumem-as-of gpumem-quiet">
          As of {new Date(snapshot.time * 1000).toLocaleString()}.{' '}
          {failure !== 'ended' && (
            <>
              Without the server extension, this updates only when cells run.{' '}
              <Button onClick={() => store.refresh(true)}>Refresh</Button>
            </>
          )}
        </p>
      )}
    </div>
  );
}

function Callouts({ layout }: { layout: Layout }): JSX.Element {
  const { store, actions } = useContext(ServicesContext);
  const found = [
    layout.strays > 0 && count(layout.strays, 'stray'),
    layout.unused > 0 && count(layout.unused, 'unused kernel'),
  ].filter(Boolean);
  const stoppable = store.snapshot?.holders.some(
    each => each.stray && each.actions.includes('stop'),
  );
  return (
    <>
      {layout.notices.map(notice => (
        <p key={notice} class="gpumem-notice gpumem-plain">
          {notice}
        </p>
      ))}
      {found.length > 0 && (
        <div class="gpumem-notice gpumem-warning gpumem-callout">
          <span>{found.join(', ')}</span>
          {layout.strays > 0 && (
            <Button
              danger
              unavailable={stoppable ? undefined : 'none of them can be stopped from here'}
              onClick={() => actions.stopStrays()}
            >
              Stop strays
            </Button>
          )}
        </div>
      )}
    </>
  );
}
