package policy

import (
	"fmt"
	"math"
	"strconv"
	"strings"
)

const (
	portHTTP  = 80
	portHTTPS = 443
)

// portRange is an inclusive range of ports. The zero value stands for a rule
// that names none.
type portRange struct{ first, last uint16 }

var allPorts = portRange{1, math.MaxUint16}

func parsePortRange(s string) (portRange, error) {
	if s == "*" {
		return allPorts, nil
	}
	from, to, isRange := strings.Cut(s, "-")
	if !isRange {
		to = from
	}
	first, err1 := strconv.ParseUint(from, 10, 16)
	last, err2 := strconv.ParseUint(to, 10, 16)
	switch {
	case err1 != nil || err2 != nil || first == 0 || last == 0:
		return portRange{}, fmt.Errorf(`%s is not a port from 1 to 65535, a range like 8000-8099, or "*"`, quote(s))
	case first > last:
		return portRange{}, fmt.Errorf("the ports are backwards; write %d-%d", last, first)
	}
	return portRange{uint16(first), uint16(last)}, nil
}

func (r portRange) isZero() bool { return r == portRange{} }

func (r portRange) contains(port uint16) bool { return r.first <= port && port <= r.last }

func (r portRange) String() string {
	switch {
	case r == allPorts:
		return "*"
	case r.first == r.last:
		return strconv.Itoa(int(r.first))
	}
	return fmt.Sprintf("%d-%d", r.first, r.last)
}
