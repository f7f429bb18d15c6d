import assert from 'node:assert/strict';
import { test } from 'node:test';
import { Actions } from '../src/actions';
import { Store } from '../src/store';
import type { Holder, Snapshot } from '../src/types';
import { holder, snapshot } from './samples';

function setUp(shown: Snapshot) {
  Object.assign(globalThis, { window: globalThis });
  const sent: string[] = [];
  const store = new Store({
    snapshot: () => Promise.resolve(shown),
    act: (id, action) => {
      sent.push(`${action} ${id}`);
      return Promise.resolve({ status: 'done', message: '', freed: sent.length === 1 ? 100 : 0 });
    },
  });
  const host = { confirm: () => Promise.resolve(true), isCurrent: () => false };
  return { sent, store, actions: new Actions(store, host) };
}

void test('a second click on Free keeps the outcome of the first', async () => {
  const kernel = holder('a');
  const { sent, store, actions } = setUp(snapshot([kernel]));
  await Promise.all([actions.free(kernel), actions.free(kernel)]);
  assert.deepEqual([sent, store.answers.get('a')?.freed], [['free a'], 100]);
  await actions.free(kernel);
  assert.equal(sent.length, 2);
});

void test('a bulk stop leaves out what works, and a kernel that is not known to be idle', async () => {
  const stray = (id: string, changes: Partial<Holder>) =>
    holder(id, { stray: 'evidence', actions: ['stop'], ...changes });
  const { sent, actions } = setUp(
    snapshot([
      stray('idle', {}),
      stray('busy', { state: 'busy' }),
      stray('no agent', { state: null }),
      stray('workers', { kind: 'process' }),
      holder('alive', { actions: ['stop'] }),
    ]),
  );
  await actions.stopStrays();
  assert.deepEqual(sent, ['stop idle', 'stop workers']);
});

void test('with a hung driver, it cannot tell whether there are strays', async () => {
  const { store, actions } = setUp(snapshot([], { stale: true }));
  await actions.stopStrays();
  assert.match(store.announcement?.message ?? '', /^Cannot tell/);
});
