const volume = await Volume.create('shared')
const box = await create('base', { envs: { KEPT: 'yes' }, volumeMounts: { '/data': volume }, network: { allowOut: [env.ASKED] } })
// Its count is only in its memory.
const counter = await box.commands.run('n=0; while read _; do echo $((n += 1)); done', { background: true, stdin: true, timeoutMs: 0 })
await counter.disconnect()
async function count(sandbox) {
  let seen = ''
  const handle = await sandbox.commands.connect(counter.pid, { onStdout: (text) => (seen += text), timeoutMs: 0 })
  await sandbox.commands.sendStdin(counter.pid, '\n')
  await until(() => seen.endsWith('\n'))
  await handle.disconnect()
  return Number(seen)
}

await step('a paused sandbox has no process, and resumes with its memory, files, volume and rules', async () => {
  equal(await count(box), 1)
  await box.files.write('/note', 'before')
  deepEqual([await box.pause(), await box.pause(), await box.isRunning()], [true, false, false])
  deepEqual(await listed({ state: ['paused'] }), [box.sandboxId])
  await until(() => !execFileSync('ps', ['-eo', 'args'], { encoding: 'utf8' }).includes(box.sandboxId))
  await rejects(box.files.read('/note'), /is paused; connect to it/)
  await volume.writeFile('/from/outside', 'while paused')
  await box.connect()
  equal(await count(box), 2)
  equal(await sh(box, `echo $KEPT $(cat /note /data/from/outside) $(wget -qO- ${env.ASKED}); echo resumed > /data/inside`), `yes beforewhile paused hello from ${env.ASKED}`)
  equal(await volume.readFile('/inside'), 'resumed\n')
  match(agentbox('log', box.sandboxId), /while read/)
})

await step('forks start from one instant, and then part', async () => {
  const forks = await box.fork({ count: 3 })
  const started = forks.filter((fork) => fork instanceof Sandbox)
  // The host has room for three sandboxes.
  deepEqual([started.length, forks.filter((fork) => fork instanceof e2b.RateLimitError).length], [2, 1], String(forks))
  await rejects(create('base'), { name: 'RateLimitError', message: /api.max_sandboxes/ })
  const [one, two] = started
  deepEqual([await count(one), await count(one), await count(two)], [3, 4, 3])
  await one.files.write('/note', 'one')
  deepEqual([await two.files.read('/note'), await box.files.read('/note')], ['before', 'before'])

  const pages = Sandbox.list({ limit: 2, order: 'asc' }), ids = []
  while (pages.hasNext) ids.push((await pages.nextItems()).map((s) => s.sandboxId))
  deepEqual([ids.map((page) => page.length), ids[0][0], new Set(ids.flat()).size], [[2, 1], box.sandboxId, 3])

  const health = (id, token) => fetch(`${env.E2B_SANDBOX_URL}/health`, { headers: { 'E2b-Sandbox-Id': id, 'X-Access-Token': token } })
  deepEqual([(await health(one.sandboxId, one.envdAccessToken)).status, (await health(two.sandboxId, one.envdAccessToken)).status], [204, 401])

  await one.setTimeout(1000)
  await until(async () => !(await listed()).includes(one.sandboxId))
  await two.kill()
})

await step('a snapshot is a template', async () => {
  deepEqual(await box.createSnapshot({ name: 'ready' }), { snapshotId: 'ready', names: ['ready'] })
  deepEqual((await box.listSnapshots().nextItems()).map((s) => s.snapshotId), ['ready'])
  const copy = await create('ready', { allowInternetAccess: false })
  deepEqual([await Sandbox.deleteSnapshot('ready'), await Sandbox.deleteSnapshot('ready')], [true, false])
  equal(await count(copy), 3)
  equal(await sh(copy, `echo $KEPT; wget -qO- ${env.ASKED} || true`), 'yes')
  await rejects(create('ready'), /no template or snapshot "ready"/)
  await copy.kill()
})

await step('a volume\'s files, whose links lead nowhere on the host', async () => {
  await sh(box, `ln -s ${env.KEY_FILE} /data/key; ln -s ../../../../../.. /data/up`)
  for (const path of ['/key', `/up${env.KEY_FILE}`]) await rejects(volume.readFile(path), /escapes/)
  await rejects(volume.readFile(`../../../../..${env.KEY_FILE}`), e2b.VolumePathNotFoundError)
  await rejects(volume.writeFile('/inside', 'again'), /set force/)
  equal((await volume.writeFile('/inside', 'again', { force: true, uid: 1000, mode: 0o600 })).uid, 1000)
  equal((await volume.updateMetadata('/inside', { mode: 0o640 })).mode, 0o640)
  await volume.makeDir('/a/b', { force: true })
  await volume.remove('/from')
  deepEqual((await volume.list('/', { depth: 2 })).map((e) => `${e.type} ${e.path}`), ['directory /a', 'directory /a/b', 'file /inside', 'symlink /key', 'symlink /up'])
  await rejects(Volume.destroy(volume.volumeId), /kill that first/)
  await box.kill()
  deepEqual([await Volume.destroy(volume.volumeId), await Volume.list()], [true, []])
})
