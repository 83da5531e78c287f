package run

import (
	"fmt"
	"strconv"
	"strings"
)

// Port is a TCP port of the guest's, and the one on the host's loopback that leads to it. A Host of 0 is any that is free.
type Port struct{ Host, Guest uint16 }

// ParsePort reads PORT or HOST:GUEST. As for Docker, 127.0.0.1: may precede them and /tcp may follow.
func ParsePort(text string) (Port, error) {
	rest := strings.TrimSuffix(strings.ToLower(strings.TrimSpace(text)), "/tcp")
	rest = strings.TrimPrefix(strings.TrimPrefix(rest, "127.0.0.1:"), "localhost:")
	host, guest, isPair := strings.Cut(rest, ":")
	switch {
	case strings.HasSuffix(rest, "/udp"):
		return Port{}, fmt.Errorf("the port %.100q: only TCP can be published", text)
	case strings.Contains(guest, ":") || isPair && strings.Contains(host, "."):
		return Port{}, fmt.Errorf("the port %.100q: ports are published on 127.0.0.1 only; leave the address out", text)
	case !isPair:
		guest = host
	case host == "":
		host = "0"
	}
	h, hostErr := strconv.ParseUint(host, 10, 16)
	g, guestErr := strconv.ParseUint(guest, 10, 16)
	if hostErr != nil || guestErr != nil || g == 0 {
		return Port{}, fmt.Errorf("%.100q is not a port; write a number from 1 to 65535, or HOST:GUEST as in 8080:80", text)
	}
	return Port{uint16(h), uint16(g)}, nil
}
