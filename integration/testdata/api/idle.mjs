const state = async (sandbox) => (await sandbox.getInfo()).state

await step('an idle sandbox pauses, a call resumes it, and a paused one is deleted in time', async () => {
  const box = await create('sleepy')
  await sh(box, 'echo kept > /dev/shm/note; sleep 6')
  equal(await state(box), 'running')
  await until(async () => (await state(box)) === 'paused')
  equal(await box.files.read('/dev/shm/note'), 'kept\n')
  await until(async () => !(await listed()).includes(box.sandboxId))
})

await step('a time-out can pause, and traffic can resume', async () => {
  const box = await create('base', { lifecycle: { onTimeout: 'pause', autoResume: true } })
  await sh(box, 'echo kept > /dev/shm/note')
  await box.setTimeout(1000)
  await until(async () => (await state(box)) === 'paused')
  equal(await sh(box, 'cat /dev/shm/note'), 'kept')
  await box.kill()
})
