import assert from 'node:assert/strict';
import { test } from 'node:test';
import { CommBackend, type Model } from '../src/comm';

void test('a request waits for as long as the kernel sends figures, and no longer', async t => {
  t.mock.timers.enable({ apis: ['setTimeout'] });
  Object.assign(globalThis, { window: globalThis });
  const listeners = new Map<string, () => void>();
  const model = { on: listeners.set.bind(listeners), send: () => undefined };
  let status = '';
  void new CommBackend(model as unknown as Model, assert.fail)
    .act('a', 'free')
    .then(answer => (status = answer.status));
  for (let n = 0; n < 100; n++) {
    t.mock.timers.tick(1000);
    listeners.get('change:_snapshot')?.();
  }
  await new Promise(setImmediate);
  assert.equal(status, '');
  t.mock.timers.tick(20_000);
  await new Promise(setImmediate);
  assert.equal(status, 'refused');
});
