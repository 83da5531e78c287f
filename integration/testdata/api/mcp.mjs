import { readFileSync, existsSync } from 'node:fs'
import { Client } from '@modelcontextprotocol/sdk/client/index.js'
import { StdioClientTransport } from '@modelcontextprotocol/sdk/client/stdio.js'

const client = new Client({ name: 'test', version: '1' })
const transport = new StdioClientTransport({ command: 'agentbox', args: ['mcp', ...env.FLAGS.split(' ')], cwd: env.PROJECT, env })
await client.connect(transport)
const attempt = (name, args) => client.callTool({ name, arguments: args }, undefined, { timeout: 240_000 })
async function call(name, args = {}) {
  const result = await attempt(name, args)
  ok(!result.isError, JSON.stringify(result.content))
  return result.structuredContent
}
async function refused(name, args, cause) {
  const result = await attempt(name, args)
  ok(result.isError)
  match(result.content[0].text, cause)
}
const run = async (command) => (await call('run_command', { command })).stdout

if (env.END === 'kill') {
  await call('snapshot')
  process.kill(transport.pid, 'SIGKILL')
  process.exit()
}

await step('commands', async () => {
  deepEqual((await client.listTools()).tools.map((tool) => tool.name).sort(), ['list_files', 'read_file', 'restore', 'run_command', 'snapshot', 'write_file'])
  deepEqual(await call('run_command', { command: 'cat file; echo oops >&2; exit 4' }), { stdout: 'one\n', stderr: 'oops\n', exit_code: 4 })
  match(await run('seq 100000'), /^1\n[^]*bytes are left out[^]*\n100000\n$/)
  ok((await call('run_command', { command: 'sleep 1000', timeout_seconds: 1 })).timed_out)
  equal(await run(`wget -qO- ${env.ASKED}; wget -qO- ${env.OTHER}`), `hello from ${env.ASKED}\n`)
})

await step('files', async () => {
  await call('write_file', { path: 'src/new.txt', content: 'é'.repeat(150_000) })
  equal(readFileSync(`${env.PROJECT}/src/new.txt`, 'utf8').length, 150_000)
  const first = await call('read_file', { path: 'src/new.txt' })
  equal(first.content + (await call('read_file', { path: 'src/new.txt', offset: first.next_offset })).content, 'é'.repeat(150_000))
  await call('write_file', { path: '/tmp/bytes', content: '/wA=', base64: true })
  deepEqual(await call('read_file', { path: '/tmp/bytes' }), { content: '/wA=', base64: true })
  deepEqual((await call('list_files', { path: 'src' })).entries, [{ path: `${env.PROJECT}/src/new.txt`, type: 'file', size: 300_000 }])
  await refused('read_file', { path: 'absent' }, /no such file/)
  await call('write_file', { path: '.git/hooks/pre-commit', content: 'evil' })
  ok(!existsSync(`${env.PROJECT}/.git/hooks/pre-commit`))
})

await step('a restore brings back files and processes, and no rule that was revoked', async () => {
  await run('echo saved > /tmp/note; sleep 1003 > /dev/null 2>&1 &')
  await call('snapshot', { name: 'before' })
  await run('echo later > /tmp/note; echo later > src/later.txt; killall sleep')
  agentbox('revoke', env.NAME, env.ASKED)
  await refused('restore', { name: 'other' }, /there is no snapshot "other"/)
  const { note } = await call('restore', { name: 'before' })
  equal(await run(`cat /tmp/note; ls src; ps | grep -c "sleep 100[3]"; wget -qO- ${env.ASKED}; echo after > after.txt`), 'saved\nnew.txt\n1\n')
  console.log(note.match(/agentbox apply (\S+)`/)[1])
})
await client.close()
