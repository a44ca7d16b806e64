#pragma once

namespace ft {

// Reading a mapped file beyond its end raises SIGBUS, from which a process cannot recover. After this call, such a
// fault in a .npy file names the file and exits with the status of bad input. Other faults go to the earlier handler,
// as all do on a system without /proc.
void report_lost_pages();

}  // namespace ft
