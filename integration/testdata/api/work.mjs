const box = await create('base', { envs: { FROM_CREATE: 'one' }, metadata: { job: 'a b&c=d%' } })
const { commands, files, pty } = box

await step('a command has its output, status, variables, directory and user', async () => {
  deepEqual(await commands.run('echo out; echo err >&2'), { exitCode: 0, error: undefined, stdout: 'out\n', stderr: 'err\n' })
  await rejects(commands.run('echo before; exit 3'), { name: 'CommandExitError', exitCode: 3, stdout: 'before\n' })
  equal(await sh(box, 'echo $FROM_CREATE $OWN $PWD', { envs: { OWN: 'two' }, cwd: '/tmp' }), 'one two /tmp')
  equal(await sh(box, 'echo $(id -u) $HOME $PWD > /dev/stdout', { user: 'user' }), '1000 /home/user /home/user')
  await rejects(commands.run('true', { cwd: '/absent' }), /working directory \/absent does not exist/)
  await rejects(commands.run('true', { user: 'stranger' }), /has no user "stranger"/)
  equal((await commands.run('seq 200000')).stdout.split('\n').length, 200001)
  const envs = Object.fromEntries(['A', 'B', 'C'].map((name) => [name, 'x'.repeat(100_000)]))
  equal(await sh(box, 'echo ${#C}', { envs }), '100000')
  await rejects(commands.run('x'.repeat(600_000)), /larger than 512 KiB/)
  equal(await sh(box, 'sleep 1000 & echo left'), 'left')
})

await step('a command in the background takes input and signals, and can be found again', async () => {
  const cat = await commands.run('echo $$ > /tmp/pid; cat', { background: true, stdin: true, timeoutMs: 0 })
  await cat.disconnect()
  deepEqual((await commands.list()).map((c) => [c.pid, c.cmd]), [[cat.pid, '/bin/bash']])
  const again = await commands.connect(cat.pid)
  await commands.sendStdin(cat.pid, 'hello')
  await commands.closeStdin(cat.pid)
  equal((await again.wait()).stdout, 'hello')
  equal(await files.read('/tmp/pid'), `${cat.pid}\n`)

  const sleeper = await commands.run('sleep 1001; true', { background: true })
  await rejects(commands.sendStdin(sleeper.pid, 'x'), /without standard input/)
  ok(await sleeper.kill())
  await rejects(sleeper.wait(), { exitCode: -1, error: 'signal: killed' })
  equal(await commands.kill(sleeper.pid), false)
  await rejects(commands.connect(999999), e2b.NotFoundError)
  await rejects(commands.run('sleep 1002; true', { timeoutMs: 1500 }), e2b.TimeoutError)
  await until(async () => (await sh(box, 'ps | grep -c "sleep 100[12]" || true')) === '0')
})

await step('a terminal', async () => {
  let screen = ''
  const shell = await pty.create({ cols: 91, rows: 27, timeoutMs: 0, onData: (data) => (screen += Buffer.from(data)) })
  const type = (text) => pty.sendInput(shell.pid, Buffer.from(text))
  await type('stty size\n')
  await until(() => screen.includes('27 91'))
  await pty.resize(shell.pid, { cols: 120, rows: 40 })
  await type('stty size; exit 7\n')
  await rejects(shell.wait(), { exitCode: 7 })
  match(screen, /40 120/)
})

await step('files', async () => {
  deepEqual({ ...(await files.write('/a/b/é "q".txt', 'text')) }, { name: 'é "q".txt', type: 'file', path: '/a/b/é "q".txt', metadata: undefined })
  await files.write([{ path: '/a/"one"', data: '1' }, { path: '/a/c/empty', data: '' }])
  equal(await sh(box, 'cat /a/b/*.txt /a/\\"one\\"'), 'text1')
  equal(await files.read('/a/c/empty'), '')
  const big = Buffer.from(Array.from({ length: 1 << 20 }, (_, i) => (i * 7) % 251))
  await files.write('/a/big', new Blob([big]).stream(), { gzip: true })
  ok(big.equals(Buffer.from(await new Response(await files.read('/a/big', { format: 'stream' })).arrayBuffer())))
  await sh(box, 'ln -s big /a/link; mkfifo /tmp/fifo')
  deepEqual((await files.list('/a', { depth: 2 })).map((e) => `${e.type} ${e.path}`),
    ['file /a/"one"', 'dir /a/b', 'file /a/b/é "q".txt', 'file /a/big', 'dir /a/c', 'file /a/c/empty', 'symlink /a/link'])
  const { size, mode, owner, permissions, modifiedTime } = await files.getInfo('/a/big')
  deepEqual([size, mode, owner, permissions], [1 << 20, 0o644, 'root', '-rw-r--r--'])
  ok(Math.abs(modifiedTime - Date.now()) < 600_000)
  deepEqual([await files.makeDir('/a/d/e'), await files.makeDir('/a/d/e')], [true, false])
  equal((await files.rename('/a/big', '/a/f/moved')).path, '/a/f/moved')
  await files.remove('/a')
  equal(await files.exists('/a'), false)
  await rejects(files.read('/a'), e2b.FileNotFoundError)
  await rejects(files.read('/tmp'), e2b.InvalidArgumentError)
  await rejects(files.read('/tmp/fifo'), /not a regular file/)
  await sh(box, 'dd if=/dev/zero of=/dev/shm/full bs=1M count=64')
  await rejects(files.write('/dev/shm/more', Buffer.alloc(2 << 20)), e2b.NotEnoughSpaceError)
  await files.remove('/dev/shm/full')
})

await step('paths are the guest\'s, and rights are the user\'s', async () => {
  await sh(box, `ln -s ${env.KEY_FILE} /tmp/key; echo private > /tmp/private; chmod 600 /tmp/private`)
  for (const path of [env.KEY_FILE, '/tmp/key', `../../../..${env.KEY_FILE}`, '/init', '/proc/1/root/init']) {
    await rejects(files.read(path), e2b.FileNotFoundError, path)
  }
  await rejects(files.read('/tmp/private', { user: 'user' }), /permission denied/)
  await rejects(files.write('/etc/mine', 'x', { user: 'user' }), /permission denied/)
  equal((await files.write('~/mine', 'x', { user: '0' })).path, '/root/mine')
  await files.write('/tmp/users/mine', 'x', { user: 'user' })
  equal(await sh(box, 'stat -c %u /tmp/users /tmp/users/mine'), '1000\n1000')
})

await step('watching', async () => {
  await files.makeDir('/w')
  const seen = new Set()
  const watch = await files.watchDir('/w', (e) => seen.add(`${e.type} ${e.name}`), { recursive: true, timeoutMs: 0 })
  await sh(box, 'mkdir -p /w/a/b; touch /w/a/b/early')
  await until(() => seen.has('create a/b/early'))
  await sh(box, 'cd /w/a/b; echo > f; chmod 600 f; mv f g; rm g')
  await until(() => seen.has('remove a/b/g'))
  for (const event of ['create a', 'create a/b/f', 'write a/b/f', 'chmod a/b/f', 'rename a/b/f', 'create a/b/g']) ok(seen.has(event), event)
  await watch.stop()
  await rejects(files.watchDir('/absent', () => {}), e2b.FileNotFoundError)
})

await step('a signed URL opens one file, for one purpose, for a time', async () => {
  const upload = await box.uploadUrl('/tmp/signed'), download = await box.downloadUrl('/tmp/signed', { useSignatureExpiration: 600 })
  equal((await fetch(upload, { method: 'POST', body: 'content' })).status, 200)
  equal(await (await fetch(download)).text(), 'content')
  for (const url of [upload, download.replace('signed', 'private'), await box.downloadUrl('/tmp/signed', { useSignatureExpiration: -5 })]) {
    equal((await fetch(url)).status, 401, url)
  }
})

await step('a port is reached with the key or its token, which the guest does not see', async () => {
  await files.write('/www/cgi-bin/env', '#!/bin/sh\nprintf "Content-Type: text/plain\\r\\n\\r\\n"; env')
  await sh(box, 'chmod +x /www/cgi-bin/env; httpd -p 8000 -h /www')
  const get = (headers, port = 8000) => fetch(`${env.E2B_SANDBOX_URL}/cgi-bin/env`, { headers: { 'E2b-Sandbox-Id': box.sandboxId, 'E2b-Sandbox-Port': port, ...headers } })
  for (const [name, value] of [['X-API-Key', env.E2B_API_KEY], ['E2b-Traffic-Access-Token', box.trafficAccessToken]]) {
    await until(async () => (await get({ [name]: value })).ok)
    const seen = await (await get({ [name]: value, 'X-Other': 'passed' })).text()
    ok(seen.includes('passed') && !seen.includes(value), seen)
  }
  equal((await get({})).status, 401)
  equal((await get({ 'X-API-Key': env.E2B_API_KEY }, 8001)).status, 502)
  match(execFileSync('curl', ['-fsS', '--noproxy', '*', '-H', `X-API-Key: ${env.E2B_API_KEY}`, `http://${box.getHost(8000)}/cgi-bin/env`], { encoding: 'utf8' }), /REQUEST_METHOD=GET/)
})

await step('info, metrics and the command line', async () => {
  const info = await box.getInfo()
  deepEqual([info.templateId, info.state, info.cpuCount, info.metadata], ['base', 'running', 2, { job: 'a b&c=d%' }])
  deepEqual([await listed({ metadata: { job: 'a b&c=d%' } }), await listed({ metadata: { job: 'a' } }), await listed({ state: ['paused'] })], [[box.sandboxId], [], []])
  await box.setTimeout(3600_000)
  ok((await box.getInfo()).endAt - info.endAt > 1700_000)
  const [m] = await box.getMetrics()
  ok(m.memUsed > 0 && m.memUsed < m.memTotal && m.memTotal <= info.memoryMB * 2 ** 20 && m.diskTotal > 0, JSON.stringify(m))
  match(agentbox('ps'), new RegExp(box.sandboxId))
  match(agentbox('log', box.sandboxId), /seq 200000/)
  match(agentbox('report', box.sandboxId), new RegExp(box.sandboxId))
})

await step('what is not served says so', async () => {
  await rejects(e2b.Template.build(e2b.Template().fromImage('busybox'), 'mine'), /does not serve building/)
  await rejects(Sandbox.create('absent'), /no template or snapshot "absent"/)
  await rejects(Sandbox.create('base', { mcp: {} }), /does not serve E2B's MCP gateway/)
  await rejects(Sandbox.create({ network: { allowPublicTraffic: true } }), /does not serve network.allowPublicTraffic/)
  await rejects(Sandbox.create({ network: { rules: { 'a.test': [{ transform: { headers: { a: 'b' } } }] } } }), /does not serve network.rules/)
  await rejects(Sandbox.create({ volumeMounts: { '/data': '../../../etc' } }), /there is no volume/)
  await rejects(box.pause({ keepMemory: false }), /does not serve pausing/)
  await rejects(files.write('/tmp/m', 'x', { metadata: { a: 'b' } }), /does not serve the metadata/)
  await rejects(Sandbox.create({ apiKey: 'e2b_' + '0'.repeat(40) }), e2b.AuthenticationError)
})

await step('killing it ends what waits for it', async () => {
  const waiting = await commands.run('sleep 1000', { background: true })
  deepEqual([await box.isRunning(), await box.kill(), await box.kill(), await box.isRunning()], [true, true, false, false])
  await rejects(waiting.wait(), /has been killed/)
  await rejects(commands.run('true'), e2b.SandboxNotFoundError)
  await rejects(Sandbox.connect(box.sandboxId), e2b.SandboxNotFoundError)
})
