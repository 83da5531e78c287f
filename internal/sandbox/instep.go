package sandbox

import (
	"context"
	"time"

	"github.com/containerd/log"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/agentbox/agentbox/agent/api"
)

const (
	networkInterval = time.Second
	shareInterval   = 250 * time.Millisecond
	clockInterval   = 5 * time.Second
	// shareWork is how much CPU time the share's server uses before the guest is told to count its inodes.
	shareWork = 10 * time.Millisecond
)

// keepInStep keeps the guest's network and clock like the host's, and its inodes in check, for as long as the VM runs.
func (s *Sandbox) keepInStep(logger *log.Entry) {
	ctx := unhurried(s.guest.life)
	if s.guest.waitReady(ctx) != nil {
		return
	}
	network, clock := time.NewTicker(networkInterval), time.NewTicker(clockInterval)
	defer network.Stop()
	defer clock.Stop()
	share, work := time.NewTicker(shareInterval), time.Duration(0)
	defer share.Stop()
	for {
		var err error
		select {
		case <-ctx.Done():
			return
		case <-network.C:
			err = s.syncNetwork(ctx)
		case <-share.C:
			if _, now := s.guest.vm.CPUTime(); (now - work).Abs() > shareWork {
				work, err = now, tell(ctx, s.guest, s.guest.agent.ShareInUse, &emptypb.Empty{})
			}
		case <-clock.C:
			err = s.guest.syncClock(ctx)
		}
		if err != nil && ctx.Err() == nil {
			logger.WithError(err).Debug("could not update the guest")
		}
	}
}

// syncClock corrects the guest's clock if it is certainly wrong.
func (g *guest) syncClock(ctx context.Context) error {
	sent := time.Now()
	reply, err := call(ctx, g, g.agent.StepClock, &api.StepClockRequest{})
	if err != nil {
		return err
	}
	// The guest read its clock at some moment of the round trip.
	doubt := time.Since(sent) / 2
	behind := sent.Add(doubt).Sub(time.Unix(0, reply.UnixNanos))
	if behind.Abs() < doubt+50*time.Millisecond {
		return nil
	}
	_, err = call(ctx, g, g.agent.StepClock, &api.StepClockRequest{Nanos: int64(behind)})
	return err
}
