import assert from 'node:assert/strict';
import { type TestContext, test } from 'node:test';
import { BackendError, type Failure } from '../src/backend';
import { Store } from '../src/store';
import { holder, snapshot } from './samples';

function setUp(t: TestContext) {
  t.mock.timers.enable({ apis: ['setTimeout'] });
  const page = Object.assign(new EventTarget(), { hidden: false });
  Object.assign(globalThis, { window: globalThis, document: page });
  const server = { polls: 0, failure: null as Failure | null };
  const store = new Store({
    snapshot: () => {
      server.polls++;
      const { failure } = server;
      return failure ? Promise.reject(new BackendError(failure)) : Promise.resolve(snapshot());
    },
    act: () => assert.fail('a store takes no action'),
    query: () => assert.fail('a store asks only for snapshots'),
  });
  const pass = async (seconds: number): Promise<void> => {
    for (let n = 0; n < seconds; n++) {
      await new Promise(setImmediate);
      t.mock.timers.tick(1000);
    }
    await new Promise(setImmediate);
  };
  return { store, server, page, pass };
}

void test('it polls once for all watchers, and only while the page is visible', async t => {
  const { store, server, page, pass } = setUp(t);
  await pass(10);
  assert.equal(server.polls, 0);
  store.setWatching('sidebar', true);
  store.setWatching('status bar', true);
  await pass(10);
  assert.equal(server.polls, 6);
  page.hidden = true;
  await pass(10);
  assert.equal(server.polls, 6);
  page.hidden = false;
  page.dispatchEvent(new Event('visibilitychange'));
  store.setWatching('sidebar', false);
  store.setWatching('status bar', false);
  await pass(10);
  assert.equal(server.polls, 7);
});

void test('a missing extension is asked once a minute, and the last figures stay', async t => {
  const { store, server, pass } = setUp(t);
  store.accept(snapshot([holder('a')]));
  server.failure = 'missing';
  store.setWatching('sidebar', true);
  await pass(59);
  assert.deepEqual(
    [server.polls, store.failure, store.snapshot?.holders.length],
    [1, 'missing', 1],
  );
  server.failure = null;
  await pass(1);
  assert.equal(store.failure, null);
});

void test('the history has five minutes, and no stale reading', t => {
  const { store } = setUp(t);
  for (const time of [0, 100, 100, 350]) store.accept(snapshot([], { time }));
  store.accept(snapshot([], { time: 360, stale: true }));
  assert.deepEqual(
    store.history.get('GPU-0')?.map(point => point.time),
    [100, 350],
  );
});

void test('a holder keeps its colour, and gives it up when it ends', t => {
  const { store } = setUp(t);
  store.accept(snapshot([holder('a'), holder('b')]));
  store.accept(snapshot([holder('c'), holder('b')]));
  assert.deepEqual(Object.fromEntries(store.colours), { b: 1, c: 0 });
});

void test('a queued outcome shows once, and not if it is older than the page', t => {
  const { store } = setUp(t);
  const done = (time: number) =>
    snapshot([holder('a', { deferred: { status: 'done', message: '', action: 'free', time } })]);
  store.accept(done(1));
  assert.equal(store.answers.size, 0);
  store.accept(done(2));
  assert.equal(store.answers.get('a')?.status, 'done');
  store.answers.clear();
  store.accept(done(2));
  assert.equal(store.answers.size, 0);
});

void test('an answer goes when a cell has run, and a state when it is no longer true', t => {
  const { store } = setUp(t);
  store.accept(snapshot([holder('a', { changes: 1 })]));
  store.answer('a', { status: 'done', message: 'pending' });
  store.expireAfterNextCell('a');
  store.announceWhileTrue(() => (store.find('b') ? null : { status: 'done', message: 'No b.' }));
  store.accept(snapshot([holder('a', { changes: 1 })]));
  assert.deepEqual([store.answers.size, store.announcement?.message], [1, 'No b.']);
  store.accept(snapshot([holder('a', { changes: 2 }), holder('b')]));
  assert.deepEqual([store.answers.size, store.announcement], [0, null]);
});
