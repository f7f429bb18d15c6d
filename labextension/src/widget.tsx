/** The entry of `%gpumem watch`. It runs in any front end, so it imports nothing of JupyterLab. */

import { render } from 'preact';
import { Actions, type Host } from './actions';
import { type Backend, restBackend } from './backend';
import { CommBackend, type Model } from './comm';
import { offeredSessionEnder } from './page';
import type { Question } from './questions';
import { Store } from './store';
import type { Snapshot } from './types';
import { mount } from './view';
import { Button, QuestionBody } from './view/parts';

/** The Jupyter server that served this page, if one did. */
function pageBackend(): Backend | null {
  const text = document.getElementById('jupyter-config-data')?.textContent;
  const { baseUrl, token } = JSON.parse(text || '{}') as { baseUrl?: string; token?: string };
  if (baseUrl === undefined) return null;
  return restBackend((path, init) => {
    const headers = new Headers({ 'Content-Type': 'application/json' });
    const xsrf = /(?:^|; )_xsrf=([^;]*)/.exec(document.cookie)?.[1];
    if (token) headers.set('Authorization', `token ${token}`);
    if (xsrf) headers.set('X-XSRFToken', xsrf);
    return fetch(baseUrl.replace(/\/?$/, '/') + path, { ...init, headers, cache: 'no-store' });
  });
}

function confirm(question: Question): Promise<boolean> {
  const dialog = document.body.appendChild(document.createElement('dialog'));
  dialog.className = 'gpumem-dialog';
  dialog.setAttribute('aria-label', question.title);
  render(
    <>
      <h2>{question.title}</h2>
      <QuestionBody question={question} />
      <footer>
        <Button onClick={() => dialog.close()}>Cancel</Button>
        <Button danger onClick={() => dialog.close('yes')}>
          {question.accept}
        </Button>
      </footer>
    </>,
    dialog,
  );
  dialog.showModal();
  return new Promise(resolve =>
    dialog.addEventListener('close', () => {
      dialog.remove();
      resolve(dialog.returnValue === 'yes');
    }),
  );
}

/** The server's store, provided that the server can see this widget's kernel, and has its protocol. */
async function serverStore(protocol: number, kernel: string | undefined): Promise<Store | null> {
  const backend = pageBackend();
  if (!backend) return null;
  const store = new Store(backend);
  await store.refresh(true);
  return store.snapshot?.protocol === protocol && store.find(kernel ?? '') ? store : null;
}

/** Until a kernel has answered, this may be an exported page, where no button can work. */
function withoutButtons(snapshot: Snapshot): Snapshot {
  const holders = snapshot.holders.map(holder => ({ ...holder, actions: [], unavailable: {} }));
  return { ...snapshot, holders };
}

async function show({ model, el }: { model: Model; el: HTMLElement }): Promise<() => void> {
  const first = model.get('_snapshot');
  const own = first.holders.find(holder => holder.current)?.id;
  const served = await serverStore(first.protocol, own);
  const comm: CommBackend = new CommBackend(model, () => void store.refresh());
  const store = served ?? new Store(comm, false);
  const pushed = (): void => store.accept(model.get('_snapshot'));
  comm.follow(!served);
  if (!served) {
    store.accept(withoutButtons(first));
    model.on('change:_snapshot', pushed);
    void store.refresh();
  }

  // A restart changes the holder's id, but not the kernel's.
  const kernelId = store.find(own ?? '')?.kernel_id;
  const host: Host = {
    confirm,
    isCurrent: holder => (kernelId ? holder.kernel_id === kernelId : holder.id === own),
    sessionEnder: offeredSessionEnder(),
  };
  el.classList.add('gpumem-widget');
  el.dataset.lmSuppressShortcuts = 'true'; // or typing a limit would run the notebook's shortcuts
  const unmount = mount(el, { store, host, actions: new Actions(store, host) });
  const visibility = new IntersectionObserver(entries =>
    store.setWatching(el, entries.at(-1)?.isIntersecting ?? false),
  );
  visibility.observe(el);

  return () => {
    visibility.disconnect();
    store.setWatching(el, false);
    model.off('change:_snapshot', pushed);
    if (!served) comm.follow(false);
    comm.dispose();
    unmount();
  };
}

export default { render: show };
